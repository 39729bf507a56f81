"""The statistics: which behaviours changed, when, and which go with an advantage."""
