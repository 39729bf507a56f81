"""Stores each token once: prompts as deltas, and sequences as their difference from the turns."""
