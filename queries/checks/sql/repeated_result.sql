SELECT
    run, step, trajectory_id, turn, tool AS signature,
    format('{}: the next prompt has its result {} times', tool, copies) AS detail
FROM stored.tool_calls
JOIN (SELECT run, trajectory_id, span_id, copies FROM stored.deliveries WHERE copies > 1) USING (run, trajectory_id, span_id)
