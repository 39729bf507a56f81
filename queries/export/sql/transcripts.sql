SELECT trajectory_id, turn, tokenizer, new_prompt_ids, output_ids, prompt_text, output_text
FROM stored.turns
JOIN (
    SELECT trajectory_id, tokenizer FROM stored.trajectories
    WHERE run = $run AND step IS NOT DISTINCT FROM $step AND list_contains($ids::TEXT[], trajectory_id)
) USING (trajectory_id)
WHERE run = $run AND step IS NOT DISTINCT FROM $step
ORDER BY trajectory_id, turn
