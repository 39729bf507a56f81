SELECT
    run, step, trajectory_id, 'warning' AS severity, 'failed_trajectory' AS kind,
    coalesce(error, 'Its end was not recorded, usually because its process died') AS detail
FROM stored.trajectories
WHERE status IN ('error', 'lost')
