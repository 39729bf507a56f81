SELECT
    trajectory_id, sequence, prompt_tokens, response_tokens, segments.trained_tokens,
    coalesce(mask_edges, []) AS mask_edges, update.reward, update.advantage, metadata
FROM segments
JOIN (SELECT trajectory_id, sequence, mask_edges FROM stored.sequences) USING (trajectory_id, sequence)
LEFT JOIN (
    SELECT trajectory_id, sequence, arg_max(reward, trained_step) AS reward, arg_max(advantage, trained_step) AS advantage
    FROM updates GROUP BY ALL
) AS update USING (trajectory_id, sequence)
WHERE trajectory_id IN (SELECT unnest($among::TEXT[]))
ORDER BY sequence
