WITH steps AS (
    SELECT
        step, validate, count(*) AS started, coalesce(epoch(max(started_at)), 0) AS latest_start,
        count(*) FILTER (status = 'running') AS running, count(*) FILTER (status NOT IN ('running', 'ok')) AS failed,
        count(*) FILTER (status = 'lost') AS lost, max(job) AS job
    FROM stored.trajectories GROUP BY ALL
), announced AS (
    SELECT step, validate, sum(trajectories) AS expected FROM stored.batches GROUP BY ALL
)
SELECT
    steps.step, steps.validate, greatest(started, expected) AS expected, started - running AS finished, running, failed,
    lost, latest_start, job, announced.expected IS NOT NULL AS is_announced
FROM steps
LEFT JOIN announced ON steps.step IS NOT DISTINCT FROM announced.step AND steps.validate = announced.validate
ORDER BY steps.validate
