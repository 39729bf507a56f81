"""Everything that rewrites or copies a run."""
