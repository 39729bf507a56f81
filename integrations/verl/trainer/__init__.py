"""Records what happens in the trainer's process."""
