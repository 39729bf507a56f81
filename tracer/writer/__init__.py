"""The writer process that does a recorder's disk work, and the pipe that leads to it."""
