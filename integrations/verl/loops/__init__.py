"""Agent loops of our own: the traced tool loop, and those that compress their context."""
