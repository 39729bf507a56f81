SELECT
    step, count(*) FILTER (kind = 'rollout') AS rollouts, count(*) FILTER (kind = 'turn') AS turns,
    count(*) FILTER (kind = 'call') AS tool_calls, count(*) FILTER (status NOT IN ('ok', 'running')) AS failed_calls,
    count(*) FILTER (kind = 'compression') AS compressions
FROM (
    SELECT step, status, 'call' AS kind FROM stored.tool_calls
    UNION ALL BY NAME SELECT step, 'rollout' AS kind FROM stored.trajectories
    UNION ALL BY NAME SELECT step, 'turn' AS kind FROM stored.turns
    UNION ALL BY NAME SELECT step, 'compression' AS kind FROM stored.compressions
)
GROUP BY step
