"""Typed answers for the dashboard and the commands: a run, a step, its groups and its tools."""
