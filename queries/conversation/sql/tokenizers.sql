WITH with_masks AS (
    SELECT trajectory_id FROM stored.turns WHERE masked IS NOT NULL
    UNION SELECT trajectory_id FROM stored.tool_calls WHERE contains(result, $mask)
    UNION SELECT trajectory_id FROM stored.deliveries WHERE contains(text, $mask)
)
SELECT
    run, step, tokenizer, list(trajectory_id) AS rollouts,
    list(trajectory_id) FILTER (trajectory_id IN (FROM with_masks)) AS masked
FROM stored.trajectories
GROUP BY run, step, tokenizer
ORDER BY count(*) DESC
