WITH shown AS (
    SELECT turn AS parent, list({position: position, text: delivered} ORDER BY position) AS results
    FROM tool_calls WHERE run = $run AND trajectory_id = $id AND delivered IS NOT NULL GROUP BY ALL
), compressed AS (
    SELECT turn FROM stored.compressions WHERE run = $run AND trajectory_id = $id
)
SELECT
    turn, parent, prompt_tokens, coalesce(output_tokens, 0) AS output_tokens, coalesce(results, []) AS results,
    turn IN (FROM compressed) AS is_compressed,
    (SELECT any_value(tokenizer) FROM stored.trajectories WHERE run = $run AND trajectory_id = $id) AS tokenizer
FROM (SELECT *, IF(turns_back BETWEEN 1 AND turn, turn - turns_back, NULL) AS parent FROM stored.turns)
LEFT JOIN shown USING (parent)
WHERE run = $run AND trajectory_id = $id
ORDER BY turn
