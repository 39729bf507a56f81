"""The rows that exports read."""
