"""The parts of the pages on what the model did."""
