-- A few records for each set of top-level keys, so that a rare tool's keys are found too.
SELECT step, source, unnest(examples) AS metadata
FROM (
    SELECT step, source, max(metadata, 3) AS examples
    FROM (
        SELECT step, 'rollout' AS source, metadata FROM stored.trajectories
        UNION ALL SELECT step, 'turn', metadata FROM stored.turns
        UNION ALL SELECT step, 'tool', metadata FROM stored.tool_calls
        UNION ALL SELECT step, 'compression', metadata FROM stored.compressions
        UNION ALL SELECT step, 'reward', metadata FROM stored.rewards
    )
    WHERE metadata IS NOT NULL
    GROUP BY step, source, json_keys(metadata)
    ORDER BY count(*) DESC
    LIMIT 100
)
