-- The errors that the model trains on
SELECT run, tool, status, error, count(*) AS calls, any_value(trajectory_id) AS trajectory_id
FROM tool_calls
WHERE status NOT IN ('ok', 'running')
GROUP BY ALL
ORDER BY calls DESC
