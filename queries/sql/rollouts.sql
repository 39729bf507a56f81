WITH page AS MATERIALIZED (
    SELECT
        trajectory_id, step, validate, group_id, sample_index, rollout_n, status, end_reason, reward, started_at,
        epoch(ended_at - started_at) AS seconds
    FROM (#include rollouts_matching)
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
