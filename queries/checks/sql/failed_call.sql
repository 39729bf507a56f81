-- verl turns these into plain text, or into nothing, and trains on.
SELECT
    run, step, trajectory_id, turn, 'warning' AS severity,
    CASE status WHEN 'unknown_tool' THEN 'unknown_tool' WHEN 'malformed' THEN 'malformed_call' WHEN 'dropped' THEN 'dropped_call'
        ELSE 'failed_call' END AS kind,
    concat_ws(': ', tool, error) AS detail, audit.signature(detail) AS signature,
    CASE status
        WHEN 'unknown_tool' THEN 'Check that the prompt and the tool config use the same names.'
        WHEN 'malformed' THEN 'Check that multi_turn.format matches the chat template. verl ends a rollout whose only call it cannot read.'
        WHEN 'dropped' THEN 'Raise the limit that is named, or tell the model of it in the prompt.'
        ELSE 'The model trains on this error as the tool''s answer. Unless its own arguments caused it, fix the tool or its server.'
    END AS advice
FROM stored.tool_calls
WHERE status IN ('error', 'timeout', 'malformed', 'unknown_tool', 'dropped')
