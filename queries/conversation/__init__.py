"""Turns token ids into text and messages, and loads rollouts for replay."""
