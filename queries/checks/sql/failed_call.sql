-- verl turns these into plain text, or into nothing, and trains on.
SELECT
    run, step, trajectory_id, turn,
    CASE status WHEN 'unknown_tool' THEN 'unknown_tool' WHEN 'malformed' THEN 'malformed_call' WHEN 'dropped' THEN 'dropped_call'
        ELSE 'failed_call' END AS kind,
    concat_ws(': ', tool, error) AS detail, audit.signature(detail) AS signature
FROM stored.tool_calls
WHERE status IN ('error', 'timeout', 'malformed', 'unknown_tool', 'dropped')
