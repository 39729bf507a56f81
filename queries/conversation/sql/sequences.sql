SELECT
    sequence, prompt_tokens, response_tokens, segments.trained_tokens, coalesce(mask_edges, []) AS mask_edges,
    update.reward, update.advantage, metadata
FROM segments
JOIN (SELECT sequence, mask_edges FROM stored.sequences WHERE trajectory_id = $id) USING (sequence)
LEFT JOIN (
    SELECT sequence, arg_max(reward, trained_step) AS reward, arg_max(advantage, trained_step) AS advantage
    FROM updates WHERE trajectory_id = $id GROUP BY sequence
) AS update USING (sequence)
WHERE trajectory_id = $id
ORDER BY sequence
