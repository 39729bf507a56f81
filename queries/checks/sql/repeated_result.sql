SELECT
    run, step, trajectory_id, turn, 'warning' AS severity, 'repeated_result' AS kind, tool AS signature,
    format('{}: the next prompt has its result {} times', tool, copies) AS detail,
    'Have the loop append each result once.' AS advice
FROM stored.tool_calls
JOIN (SELECT run, trajectory_id, span_id, copies FROM stored.deliveries WHERE copies > 1) USING (run, trajectory_id, span_id)
