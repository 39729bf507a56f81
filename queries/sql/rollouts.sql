WITH page AS MATERIALIZED (
    SELECT
        trajectory_id, step, validate, group_id, sample_index, rollout_n, status, end_reason, reward, started_at,
        epoch(ended_at - started_at) AS seconds, count(*) OVER () AS matches
    FROM trajectories
    WHERE run = $run
        AND ($step IS NULL OR step = $step)
        AND ($validate IS NULL OR validate = $validate)
        AND ($status IS NULL OR status = $status)
        AND ($end_reason IS NULL OR end_reason = $end_reason)
        AND ($min_reward IS NULL OR reward >= $min_reward)
        AND ($max_reward IS NULL OR reward <= $max_reward)
        AND ($call_status IS NULL OR trajectory_id IN (SELECT trajectory_id FROM stored.tool_calls WHERE status = $call_status))
        AND (NOT $compressed OR trajectory_id IN (SELECT trajectory_id FROM stored.compressions))
    ORDER BY started_at DESC, trajectory_id
    LIMIT $page_size OFFSET $offset
)
SELECT
    page.* EXCLUDE (started_at),
    (SELECT count(*) FROM stored.turns AS t WHERE t.run = $run AND t.trajectory_id = page.trajectory_id) AS turns,
    (SELECT count(*) FROM stored.tool_calls AS c
        WHERE c.run = $run AND c.trajectory_id = page.trajectory_id AND c.status NOT IN ('ok', 'running')) AS failed_calls,
    (SELECT count(*) FROM stored.compressions AS c WHERE c.run = $run AND c.trajectory_id = page.trajectory_id) AS compressions
FROM page
ORDER BY started_at DESC, trajectory_id
