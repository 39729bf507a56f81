SELECT
    trajectory_id, turn, status, prompt_tokens, shared_tokens, output_tokens, coalesce(new_prompt_ids, []) AS new_prompt_ids,
    coalesce(output_ids, []) AS output_ids, logprobs, prompt_text, output_text, error, traceback, metadata,
    epoch(started_at) AS started_at, epoch(ended_at - started_at) AS seconds
FROM turns
WHERE trajectory_id IN (SELECT unnest($among::TEXT[]))
ORDER BY turn
