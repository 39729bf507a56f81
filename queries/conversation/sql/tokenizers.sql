SELECT
    trajectory_id, tokenizer,
    trajectory_id IN (
        SELECT trajectory_id FROM stored.turns WHERE masked IS NOT NULL
        UNION SELECT trajectory_id FROM stored.tool_calls WHERE contains(result, $mask)
        UNION SELECT trajectory_id FROM stored.deliveries WHERE contains(text, $mask)
    ) AS has_masks
FROM stored.trajectories
WHERE trajectory_id IN (SELECT unnest($among::TEXT[]))
