SELECT
    (SELECT count(*) FROM stored.trajectories WHERE run = $run) AS rollouts,
    (SELECT count(*) FROM stored.turns WHERE run = $run) AS turns,
    (SELECT count(*) FROM stored.tool_calls WHERE run = $run) AS tool_calls,
    (SELECT count(*) FROM stored.tool_calls WHERE run = $run AND status NOT IN ('ok', 'running')) AS failed_calls,
    (SELECT count(*) FROM stored.compressions WHERE run = $run) AS compressions,
    (SELECT count(*) FROM stored.writers WHERE run = $run AND state IN ('alive', 'silent')) AS live_writers
