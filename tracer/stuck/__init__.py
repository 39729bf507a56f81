"""Finds what has waited for too long, and on which line."""
