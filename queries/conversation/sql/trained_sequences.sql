SELECT
    sequence, prompt_ids, response_ids, response_mask, s.logprobs, matched,
    trained.logprobs AS trainer_logprobs, advantage, advantages, trained.reward, mask_edges AS trained_edges
FROM (FROM sequences WHERE run = $run AND trajectory_id = $id) AS s
JOIN (SELECT sequence, matched FROM stored.sequences WHERE run = $run AND trajectory_id = $id) USING (sequence)
LEFT JOIN (
    SELECT DISTINCT ON (sequence) * FROM updates WHERE run = $run AND trajectory_id = $id ORDER BY recorded_at DESC
) AS trained USING (sequence)
WHERE response_ids IS NOT NULL
ORDER BY sequence
