"""Reads what other tools wrote into a run: verl's rollout dumps, and OTLP JSON. See docs/import.md."""
