SELECT
    run, step, trajectory_id, turn, tool AS signature,
    format('{}: the model was shown other text than the {} characters that the tool returned', tool, length(result))
        AS detail
FROM stored.tool_calls
JOIN (SELECT run, trajectory_id, span_id, text FROM stored.deliveries WHERE text IS NOT NULL) USING (run, trajectory_id, span_id)
WHERE NOT contains(text, result)
