SELECT step, validate, count(*) AS count, avg(number) AS mean, min(number) AS lowest, max(number) AS highest
FROM (SELECT trajectory_id, step, TRY_CAST(value AS DOUBLE) AS number FROM (#include reports/metadata/rows))
JOIN (SELECT trajectory_id, validate FROM stored.trajectories WHERE NOT padding) USING (trajectory_id)
WHERE isfinite(number) AND step IS NOT NULL
GROUP BY ALL
ORDER BY ALL
