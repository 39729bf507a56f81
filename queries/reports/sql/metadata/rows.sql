-- The raw metadata of one kind of record, with the value under one key.
SELECT trajectory_id, step, turn, metadata, json_extract(metadata, $pointer) AS value
FROM (
    SELECT trajectory_id, step, metadata FROM stored.trajectories WHERE $source = 'rollout'
    UNION ALL BY NAME SELECT trajectory_id, step, turn, metadata FROM stored.turns WHERE $source = 'turn'
    UNION ALL BY NAME SELECT trajectory_id, step, turn, metadata FROM stored.tool_calls
        WHERE $source = 'tool' AND ($tool IS NULL OR tool = $tool)
    UNION ALL BY NAME SELECT trajectory_id, step, turn, metadata FROM stored.compressions WHERE $source = 'compression'
    UNION ALL BY NAME SELECT trajectory_id, step, metadata FROM stored.rewards WHERE $source = 'reward'
)
