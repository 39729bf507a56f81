WITH rollouts AS (
    SELECT trajectory_id, step, validate, reward FROM stored.trajectories
    WHERE run = $run AND status <> 'running' AND step IS NOT NULL AND NOT padding
), generated AS (
    SELECT trajectory_id, count(*) AS turn_count, sum(output_tokens) AS tokens FROM stored.turns WHERE run = $run GROUP BY ALL
), called AS (
    SELECT trajectory_id, count(*) AS calls, count(*) FILTER (status <> 'ok') AS failures
    FROM stored.tool_calls WHERE run = $run GROUP BY ALL
), compressed AS (
    SELECT trajectory_id, count(*) AS compression_count FROM stored.compressions WHERE run = $run GROUP BY ALL
)
SELECT
    step, validate, count(*) AS rollouts,
    avg(reward) FILTER (isfinite(reward)) AS reward,
    avg(coalesce(turn_count, 0)) AS turns,
    avg(coalesce(tokens, 0)) AS output_tokens,
    sum(failures) / nullif(sum(calls), 0) AS failed_call_share,
    avg(coalesce(compression_count, 0)) AS compressions
FROM rollouts
LEFT JOIN generated USING (trajectory_id)
LEFT JOIN called USING (trajectory_id)
LEFT JOIN compressed USING (trajectory_id)
GROUP BY ALL
ORDER BY step
