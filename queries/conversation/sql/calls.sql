SELECT
    results.*, tool, source, status, arguments, reward, error, traceback, metadata, extras, events, server, attempts,
    queue_seconds, epoch(started_at) AS started_at, epoch(ended_at - started_at) AS seconds
FROM (
#include conversation/results
) AS results
JOIN tool_calls USING (trajectory_id, span_id)
