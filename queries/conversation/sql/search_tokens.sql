SELECT trajectory_id, turn, tokenizer, list_concat(new_prompt_ids, output_ids) AS ids
FROM stored.turns
JOIN (SELECT trajectory_id, tokenizer FROM stored.trajectories) USING (trajectory_id)
WHERE tokenizer IS NOT NULL AND new_prompt_ids IS NOT NULL
