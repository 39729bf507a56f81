"""The parts of the pages on steps and tools."""
