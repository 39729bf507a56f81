SELECT
    run, step, trajectory_id, turn, 'warning' AS severity, 'cut_result' AS kind, tool AS signature,
    format('{}: the model was shown other text than the {} characters that the tool returned', tool, length(result))
        AS detail,
    'Raise multi_turn.max_tool_response_length, which is 256 characters by default, or have the tool return less.' AS advice
FROM stored.tool_calls
JOIN (SELECT run, trajectory_id, span_id, text FROM stored.deliveries WHERE text IS NOT NULL) USING (run, trajectory_id, span_id)
WHERE NOT contains(text, result)
