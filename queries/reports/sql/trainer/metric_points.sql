SELECT step, name, arg_max_null(value, (job, recorded_at)) AS value
FROM stored.metrics
WHERE run = $run AND step IS NOT NULL AND list_contains($names::TEXT[], name)
GROUP BY step, name
ORDER BY step, name
