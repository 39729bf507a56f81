"""What a run holds on disk. docs/storage-format.md describes it."""
