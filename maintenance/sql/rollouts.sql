-- A finding keeps its rollout whole if it is more than a note, or if it could not be made again without the text.
WITH flags AS (
    SELECT trajectory_id, min(kind) AS flag
    FROM findings
    WHERE (severity <> 'info' OR kind = 'forgotten_result') AND NOT list_contains(string_split($ignored, ' '), kind)
    GROUP BY trajectory_id
)
SELECT trajectory_id, step, group_id, rollout_n, pruned, CASE WHEN NOT pruned THEN flag END AS flag
FROM stored.trajectories LEFT JOIN flags USING (trajectory_id)
WHERE status <> 'running'
