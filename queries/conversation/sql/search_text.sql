SELECT
    trajectory_id, min(turn) AS turn,
    arg_min(text[greatest(found_at - $margin, 1):found_at + length($text) + $margin], coalesce(turn, -1)) AS excerpt
FROM (
    SELECT trajectory_id, turn, text, strpos(lower(text), lower($text)) AS found_at
    FROM (
        SELECT trajectory_id, turn, unnest([tool, arguments, result, error]) AS text FROM stored.tool_calls
        UNION ALL SELECT trajectory_id, turn, error FROM stored.turns
        UNION ALL SELECT trajectory_id, NULL, unnest([trajectory_id, group_id, error]) FROM stored.trajectories
    )
)
WHERE found_at > 0
GROUP BY trajectory_id
