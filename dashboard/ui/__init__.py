"""Elements, URL state and formatting. They know nothing of runs."""
