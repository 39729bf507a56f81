WITH generated AS (
    SELECT trajectory_id, count(*) AS turn_count, sum(output_tokens) AS tokens, max(prompt_tokens + output_tokens) AS context
    FROM stored.turns GROUP BY ALL
), called AS (
    SELECT trajectory_id, count(*) AS calls, count(*) FILTER (status <> 'ok') AS failures FROM stored.tool_calls GROUP BY ALL
), compressed AS (
    SELECT trajectory_id, count(*) AS compression_count FROM stored.compressions GROUP BY ALL
)
SELECT
    step, validate, count(*) AS rollouts,
    avg(reward) FILTER (isfinite(reward)) AS reward,
    avg(coalesce(turn_count, 0)) AS turns,
    avg(tokens) AS output_tokens,
    avg(context) AS longest_context,
    sum(failures) / nullif(sum(calls), 0) AS failed_call_share,
    avg(coalesce(compression_count, 0)) AS compressions,
    epoch(max(ended_at) - min(started_at)) AS seconds,
    histogram(coalesce(end_reason, 'unknown')) AS end_reasons
FROM trajectories
LEFT JOIN generated USING (trajectory_id)
LEFT JOIN called USING (trajectory_id)
LEFT JOIN compressed USING (trajectory_id)
WHERE status <> 'running' AND step IS NOT NULL AND NOT padding
GROUP BY step, validate
ORDER BY step, validate
