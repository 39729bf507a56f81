WITH generated AS (
    SELECT trajectory_id, sum(coalesce(output_tokens, length(output_text) // 4)) AS tokens FROM stored.turns GROUP BY trajectory_id
), asked AS (
    #include explain/prompt_keys
)
SELECT
    step, any_value(prompt) AS prompt, any_value(sample_index) AS sample_index, min(trajectory_id) AS trajectory_id,
    any_value(coalesce(metadata ->> '$.dataset.data_source', metadata ->> '$.data_source')) AS data_source,
    count(*) AS rollouts, avg(reward) AS reward, min(reward) AS lowest, max(reward) AS highest,
    coalesce(sum(tokens), 0)::BIGINT AS tokens
FROM trajectories
LEFT JOIN generated USING (trajectory_id)
LEFT JOIN asked USING (trajectory_id)
WHERE NOT validate AND NOT padding AND isfinite(reward)
GROUP BY step, coalesce(group_id, prompt::TEXT, trajectory_id)
