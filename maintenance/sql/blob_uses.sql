-- Anything that looks like a digest counts, which at worst keeps a blob too long.
SELECT DISTINCT trajectory_id, step, unnest(regexp_extract_all(document, '"([0-9a-f]{32})"', 1)) AS digest
FROM (
    SELECT trajectory_id, step, metadata AS document FROM stored.trajectories
    UNION ALL SELECT trajectory_id, step, metadata FROM stored.turns
    UNION ALL SELECT trajectory_id, step, concat(metadata, extras) FROM stored.tool_calls
    UNION ALL SELECT trajectory_id, step, metadata FROM stored.compressions
    UNION ALL SELECT trajectory_id, step, metadata FROM stored.rewards
    UNION ALL SELECT trajectory_id, step, metadata FROM stored.other_spans
    UNION ALL SELECT trajectory_id, step, metadata FROM stored.sequences
)
WHERE contains(document, '"blobs"')
UNION SELECT trajectory_id, step, result_digest FROM stored.tool_calls WHERE result_digest IS NOT NULL
