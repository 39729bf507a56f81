WITH generated AS (
    SELECT trajectory_id, count(*) AS turns, sum(output_tokens)::BIGINT AS output_tokens
    FROM stored.turns WHERE run = $run AND step IS NOT DISTINCT FROM $step GROUP BY ALL
), called AS (
    SELECT
        trajectory_id,
        list({tool: tool, status: status, seconds: epoch(ended_at - started_at)}) AS calls
    FROM stored.tool_calls WHERE run = $run AND step IS NOT DISTINCT FROM $step GROUP BY ALL
), compressed AS (
    SELECT trajectory_id, count(*) AS compressions
    FROM stored.compressions WHERE run = $run AND step IS NOT DISTINCT FROM $step GROUP BY ALL
), lost AS (
    SELECT trajectory_id, list(name) AS lost_calls
    FROM spans WHERE run = $run AND step IS NOT DISTINCT FROM $step AND status = 'lost' AND kind <> 'trajectory' GROUP BY ALL
)
SELECT
    trajectory_id, group_id, rollout_n, status, end_reason, reward, advantage, epoch(ended_at - started_at) AS seconds,
    coalesce(turns, 0) AS turns, output_tokens, coalesce(calls, []) AS calls, coalesce(compressions, 0) AS compressions,
    coalesce(lost_calls, []) AS lost_calls
FROM trajectories
LEFT JOIN generated USING (trajectory_id)
LEFT JOIN called USING (trajectory_id)
LEFT JOIN compressed USING (trajectory_id)
LEFT JOIN lost USING (trajectory_id)
WHERE run = $run AND step IS NOT DISTINCT FROM $step AND validate = $validate AND NOT padding
ORDER BY trajectory_id
