SELECT
    run, step, trajectory_id, turn, tool AS signature,
    IF((extras ->> 'truncated') = 'true',
        format('{}: verl cut the result to {} characters', tool, length(coalesce(text, result))),
        format('{}: the model was shown other text than the {} characters that the tool returned',
            tool, coalesce(result_length, length(result)))
    ) AS detail
FROM stored.tool_calls
JOIN (SELECT run, trajectory_id, span_id, text FROM stored.deliveries) USING (run, trajectory_id, span_id)
WHERE (extras ->> 'truncated') = 'true' OR (NOT contains(text, result) AND (extras ->> 'result_type') IS NULL)
