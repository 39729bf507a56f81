SELECT
    run, step, trajectory_id, turn, 'warning' AS severity, 'cut_result' AS kind,
    format('{}: the model was shown other text than the {} characters that the tool returned', tool, length(result))
        AS detail
FROM tool_calls
WHERE NOT contains(delivered, result)
