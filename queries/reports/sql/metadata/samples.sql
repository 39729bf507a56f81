-- A few records for each set of top-level keys, so that a rare tool's keys are found too.
SELECT step, source, tool, unnest(examples) AS metadata
FROM (
    SELECT step, source, tool, max(metadata, 3) AS examples
    FROM (
        SELECT step, 'rollout' AS source, NULL AS tool, metadata FROM stored.trajectories
        UNION ALL SELECT step, 'turn', NULL, metadata FROM stored.turns
        UNION ALL SELECT step, 'tool', tool, metadata FROM stored.tool_calls
        UNION ALL SELECT step, 'compression', NULL, metadata FROM stored.compressions
        UNION ALL SELECT step, 'reward', NULL, metadata FROM stored.rewards
    )
    WHERE metadata IS NOT NULL
    GROUP BY step, source, tool, json_keys(metadata)
    ORDER BY count(*) DESC
    LIMIT 200
)
