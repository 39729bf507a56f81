-- The slowest tool calls
SELECT run, trajectory_id, turn, tool, epoch(ended_at - started_at) AS seconds, queue_seconds, arguments
FROM tool_calls
ORDER BY seconds DESC NULLS LAST
LIMIT 20
