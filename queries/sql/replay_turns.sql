SELECT
    turn, status, prompt_tokens, shared_tokens, coalesce(new_prompt_ids, []) AS new_prompt_ids,
    coalesce(output_ids, []) AS output_ids, error, traceback, metadata, epoch(ended_at - started_at) AS seconds
FROM turns
WHERE run = $run AND trajectory_id = $id
ORDER BY turn
