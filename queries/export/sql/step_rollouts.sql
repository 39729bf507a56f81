WITH called AS (
    SELECT trajectory_id, list({tool: tool, status: status, seconds: epoch(ended_at - started_at)}) AS own_calls
    FROM stored.tool_calls GROUP BY ALL
), lost AS (
    SELECT trajectory_id, list(name) AS lost_calls FROM spans WHERE status = 'lost' AND kind <> 'trajectory' GROUP BY ALL
)
SELECT
    trajectory_id, group_id, rollout_n, status, end_reason, reward, advantage, seconds, turns,
    coalesce(own_calls, []) AS calls, coalesce(lost_calls, []) AS lost_calls
FROM stored.rollout_totals
LEFT JOIN called USING (trajectory_id)
LEFT JOIN lost USING (trajectory_id)
WHERE validate = $validate AND NOT padding
ORDER BY trajectory_id
