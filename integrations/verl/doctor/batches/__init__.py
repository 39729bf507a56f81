"""Batch sizes: what is wrong with them, and the nearest ones that work."""
