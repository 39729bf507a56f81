SELECT
    trajectory_id, turn, position, tool, status, arguments, result, delivered, reward, error, traceback, metadata, extras, events,
    server, attempts, queue_seconds, epoch(started_at) AS started_at, epoch(ended_at - started_at) AS seconds
FROM tool_calls
WHERE trajectory_id IN (SELECT unnest($among::TEXT[]))
ORDER BY turn NULLS FIRST, position
