-- A finding about a group names one of its rollouts, and makes sense only beside the others.
WITH found AS MATERIALIZED (
    SELECT trajectory_id, IF(starts_with(kind, 'group_'), group_id, NULL) AS group_id
    FROM all_findings
    WHERE run = $run AND step IS NOT DISTINCT FROM $step AND (list_contains($wanted, kind) OR list_contains($wanted, severity))
)
SELECT trajectory_id
FROM stored.trajectories
WHERE run = $run AND step IS NOT DISTINCT FROM $step
    AND (trajectory_id IN (SELECT trajectory_id FROM found) OR group_id IN (SELECT group_id FROM found))
