-- The steps that have rollouts running, or else the one that started last.
WITH steps AS (
    SELECT
        step, validate, count(*) AS started, max(started_at) AS latest_start,
        count(*) FILTER (status = 'running') AS running, count(*) FILTER (status NOT IN ('running', 'ok')) AS failed
    FROM stored.trajectories WHERE run = $run GROUP BY ALL
), announced AS (
    SELECT step, validate, sum(trajectories) AS expected FROM stored.batches WHERE run = $run GROUP BY ALL
)
SELECT steps.step, steps.validate, greatest(started, expected) AS expected, started - running AS finished, running, failed
FROM steps
LEFT JOIN announced ON steps.step IS NOT DISTINCT FROM announced.step AND steps.validate = announced.validate
QUALIFY running > 0 OR latest_start = max(latest_start) OVER ()
ORDER BY latest_start
