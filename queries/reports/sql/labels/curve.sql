WITH rollouts AS (
    SELECT step, validate, trajectory_id, reward, count(*) OVER (PARTITION BY step, validate) AS of_rollouts
    FROM trajectories WHERE NOT padding
)
SELECT step, validate, value, count(*) AS rollouts, of_rollouts, avg(reward) FILTER (isfinite(reward)) AS reward
FROM (SELECT DISTINCT trajectory_id, value::TEXT AS value FROM labels WHERE name = $name)
JOIN rollouts USING (trajectory_id)
GROUP BY ALL
ORDER BY step, validate, value
