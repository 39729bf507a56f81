WITH rollouts AS (
    SELECT step, validate, count(*) AS rollouts, count(*) FILTER (status = 'running') AS running
    FROM stored.trajectories WHERE run = $run GROUP BY ALL
), announced AS (
    SELECT step, validate, sum(trajectories) AS expected FROM stored.batches WHERE run = $run GROUP BY ALL
)
SELECT
    step, validate, rollouts, running,
    IF(validate, coalesce(rollouts >= expected, false), coalesce(step IN (SELECT step FROM stored.updates WHERE run = $run), false))
        OR coalesce(step < max(step) OVER (), false) AS is_over
FROM rollouts LEFT JOIN announced USING (step, validate)
ORDER BY step NULLS FIRST, validate
