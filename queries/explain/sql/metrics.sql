SELECT step, name, last(value ORDER BY job, recorded_at) AS value FROM stored.metrics WHERE step IS NOT NULL GROUP BY step, name
