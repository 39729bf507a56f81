SELECT
    step, trajectory_id,
    CASE
        WHEN status = 'running' THEN 'running'
        WHEN pruned THEN 'pruned'
        WHEN trajectory_id IN (SELECT trajectory_id FROM stored.latest_labels WHERE version = $version) THEN 'seen'
        ELSE 'unseen'
    END AS state
FROM stored.trajectories
ORDER BY step, started_at, trajectory_id
