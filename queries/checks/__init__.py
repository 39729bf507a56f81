"""The checks that produce findings. See docs/findings.md."""
