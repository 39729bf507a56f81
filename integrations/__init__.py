"""One subpackage for each outside system. Their heavy imports stay inside them."""
