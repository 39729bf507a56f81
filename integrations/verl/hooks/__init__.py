"""The wrappers around verl's loops, parsers and tools that record a rollout."""
