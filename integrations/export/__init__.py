"""Sends runs to other systems. Exports read the record, so they cannot slow training. See docs/export.md."""
