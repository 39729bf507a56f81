SELECT
    step, kind, severity, signature, count(*) AS count, count(DISTINCT trajectory_id) AS rollouts,
    arg_max(found, (trajectory_id, -coalesce(turn, 0), -coalesce(token, 0))) AS example
FROM findings AS found
WHERE kind <> 'recorder_loss' AND list_position($steps, step) > 0
GROUP BY step, kind, severity, signature
