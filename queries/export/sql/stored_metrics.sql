SELECT step, name, value FROM stored.metrics
