SELECT
    kind, severity, signature, count(*) AS count, count(DISTINCT trajectory_id) AS rollouts,
    histogram(step) AS by_step,
    arg_max(found, (coalesce(step, -1), trajectory_id, -coalesce(turn, 0))) AS example
FROM findings AS found
WHERE run = $run AND ($steps IS NULL OR list_position($steps, step) > 0)
GROUP BY kind, severity, signature
