"""Settings that Hydra accepts and the job ignores."""
