-- One number for each prompt. Datasets repeat an index, or have none, so the first turn's prompt is compared too.
SELECT
    trajectory_id,
    CASE WHEN sample_index IS NOT NULL OR content IS NOT NULL THEN (hash(sample_index, content) >> 1)::BIGINT END AS prompt
FROM stored.trajectories
LEFT JOIN (
    SELECT trajectory_id, any_value(hash(new_prompt_ids, prompt_text)) AS content
    FROM stored.turns
    WHERE turn = 0 AND (len(new_prompt_ids) > 0 OR prompt_text IS NOT NULL)
    GROUP BY trajectory_id
) USING (trajectory_id)
