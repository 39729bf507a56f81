"""What each rollout did, worked out one step at a time."""
