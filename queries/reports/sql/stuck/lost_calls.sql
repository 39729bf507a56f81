-- A lost phase is the end of its job. That is a finding, and no longer a wait.
SELECT run, kind, name, trajectory_id, step, turn, arguments, span_id, parent_span_id, writer, epoch(started_at) AS started_at
FROM (
    SELECT * REPLACE (coalesce(tool, name) AS name), 'tool' AS kind FROM stored.tool_calls
    UNION ALL BY NAME SELECT *, 'generate' AS kind FROM stored.turns
    UNION ALL BY NAME SELECT *, 'reward' AS kind FROM stored.rewards
    UNION ALL BY NAME SELECT * REPLACE (coalesce(nullif(agent, ''), name) AS name), 'rollout' AS kind FROM stored.trajectories
)
WHERE status = 'lost' AND run = $run AND list_contains($writers, writer)
