-- Datasets repeat an index, or have none, so the prompts are compared too. A pruned prompt is taken on trust.
WITH candidates AS (
    SELECT trajectory_id, step, validate, group_id, sample_index, rollout_n, status, reward FROM trajectories
    WHERE sample_index IS NOT DISTINCT FROM $sample_index AND validate = $validate AND NOT padding AND group_id IS NOT NULL
), first_prompts AS (
    SELECT trajectory_id, coalesce(new_prompt_ids = $prompt_ids::INTEGER[], prompt_text = $prompt_text, $sample_index IS NOT NULL) AS is_same
    FROM stored.turns
    WHERE turn = 0 AND trajectory_id IN (SELECT trajectory_id FROM candidates)
)
SELECT
    step, validate, group_id, any_value(sample_index) AS sample_index, NULL AS prompt,
    list({trajectory_id: trajectory_id, status: status, reward: reward} ORDER BY rollout_n, trajectory_id) AS members
FROM candidates
LEFT JOIN first_prompts USING (trajectory_id)
GROUP BY step, validate, group_id
HAVING bool_or(is_same)
ORDER BY step, group_id
