WITH generated AS (
    SELECT trajectory_id, count(*) AS turns, sum(output_tokens) AS output_tokens FROM stored.turns GROUP BY ALL
), called AS (
    SELECT trajectory_id, count(*) FILTER (status NOT IN ('ok', 'running')) AS failed FROM stored.tool_calls GROUP BY ALL
), compressed AS (
    SELECT trajectory_id, count(*) AS compressions FROM stored.compressions GROUP BY ALL
)
SELECT
    trajectory_id, step, validate, group_id, sample_index, rollout_n, status, end_reason, reward, advantage, pruned,
    epoch(ended_at - started_at) AS seconds, coalesce(turns, 0) AS turns, output_tokens,
    coalesce(failed, 0) AS failed_calls, coalesce(compressions, 0) AS compressions
FROM trajectories
LEFT JOIN generated USING (trajectory_id)
LEFT JOIN called USING (trajectory_id)
LEFT JOIN compressed USING (trajectory_id)
WHERE trajectory_id IN (SELECT unnest($among::TEXT[]))
