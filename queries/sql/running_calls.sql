-- Open spans are never sealed, so the cost of this does not grow with the run.
SELECT
    run, kind, name, trajectory_id, step, turn, arguments, span_id, writer,
    greatest($now - epoch(started_at), 0) AS age_seconds
FROM (
    SELECT * REPLACE (coalesce(tool, name) AS name), 'tool' AS kind FROM live.tool_calls WHERE status = 'running'
    UNION ALL BY NAME SELECT *, 'generate' AS kind FROM live.turns WHERE status = 'running'
    UNION ALL BY NAME SELECT *, 'reward' AS kind FROM live.rewards WHERE status = 'running'
)
WHERE $run IS NULL OR run = $run
ORDER BY started_at
