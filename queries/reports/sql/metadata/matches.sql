SELECT trajectory_id, min(turn) AS turn, left(arg_min(text, coalesce(turn, 0)), 200) AS excerpt
FROM (
    SELECT trajectory_id, turn, coalesce(value ->> '$', 'null') AS text, TRY_CAST(value AS DOUBLE) AS number
    FROM (#include reports/metadata/rows)
    WHERE value IS NOT NULL
)
WHERE CASE $operator
    WHEN '' THEN true
    WHEN '~' THEN contains(lower(text), lower($operand))
    WHEN '=' THEN text = $operand OR number = TRY_CAST($operand AS DOUBLE)
    WHEN '!=' THEN NOT coalesce(text = $operand OR number = TRY_CAST($operand AS DOUBLE), false)
    WHEN '<' THEN number < TRY_CAST($operand AS DOUBLE)
    WHEN '<=' THEN number <= TRY_CAST($operand AS DOUBLE)
    WHEN '>' THEN number > TRY_CAST($operand AS DOUBLE)
    WHEN '>=' THEN number >= TRY_CAST($operand AS DOUBLE)
END
GROUP BY trajectory_id
