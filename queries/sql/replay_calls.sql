SELECT
    turn, tool, status, arguments, result, delivered, reward, error, traceback, metadata, extras, events,
    epoch(ended_at - started_at) AS seconds
FROM tool_calls
WHERE run = $run AND trajectory_id = $id
ORDER BY turn NULLS FIRST, position
