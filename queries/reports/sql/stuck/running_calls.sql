-- Open spans are never sealed, so the cost of this does not grow with the run.
SELECT run, kind, name, trajectory_id, step, turn, arguments, span_id, parent_span_id, writer, epoch(started_at) AS started_at
FROM (
    SELECT * REPLACE (coalesce(tool, name) AS name), 'tool' AS kind FROM live.tool_calls
    UNION ALL BY NAME SELECT *, 'generate' AS kind FROM live.turns
    UNION ALL BY NAME SELECT *, 'reward' AS kind FROM live.rewards
    UNION ALL BY NAME SELECT * REPLACE (coalesce(nullif(agent, ''), name) AS name), 'rollout' AS kind FROM live.trajectories
    UNION ALL BY NAME SELECT * REPLACE ('' AS trajectory_id), 'phase' AS kind FROM live.phases WHERE name <> $pause
)
WHERE status = 'running' AND run = $run
