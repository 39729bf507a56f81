SELECT DISTINCT name FROM stored.metrics WHERE run = $run AND value IS NOT NULL ORDER BY name
