SELECT
    len(prompt_ids) AS prompt_tokens, len(response_ids) AS response_tokens,
    coalesce(list_sum(response_mask), 0) AS trained_tokens, metadata
FROM sequences
WHERE run = $run AND trajectory_id = $id
ORDER BY sequence
