SELECT *, coalesce(nullif(CASE $order
    WHEN 'lowest reward' THEN reward
    WHEN 'highest reward' THEN -reward
    WHEN 'slowest' THEN -epoch(ended_at - started_at)
END, 'nan'::DOUBLE), 'inf'::DOUBLE) AS rank
-- A bound takes in the rewards that are shown as it, with three digits, and those that equal it in a trainer's float32.
FROM (
    SELECT *, CASE WHEN abs(reward) < 1000 THEN printf('%.3g', reward)::DOUBLE ELSE round(reward) END AS shown
    FROM trajectories
)
WHERE ($validate IS NULL OR validate = $validate)
    AND ($status IS NULL OR status = $status)
    AND ($fate IS NULL OR status <> 'running' AND NOT padding AND coalesce(fate, IF(status = 'ok', 'unknown', 'failed')) = $fate)
    AND ($end_reason IS NULL OR end_reason = $end_reason)
    AND ($min_reward IS NULL OR greatest(reward * (1 + 1e-7), reward * (1 - 1e-7), shown) >= $min_reward AND NOT isnan(reward))
    AND ($max_reward IS NULL OR least(reward * (1 + 1e-7), reward * (1 - 1e-7), shown) <= $max_reward)
    AND ($among IS NULL OR trajectory_id IN (SELECT unnest($among::TEXT[])))
    AND (NOT $compressed OR trajectory_id IN (SELECT trajectory_id FROM stored.compressions))
    AND ($tool IS NULL AND $call_status IS NULL OR trajectory_id IN (
        SELECT trajectory_id FROM stored.tool_calls
        WHERE ($tool IS NULL OR tool = $tool) AND ($call_status IS NULL OR status = $call_status)
    ))
