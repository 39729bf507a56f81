"""Imports ATIF trajectories, and the trials of Harbor that hold them."""
