SELECT
    run, step, trajectory_id, 'warning' AS severity, 'failed_trajectory' AS kind,
    coalesce(error, 'Its end was not recorded, usually because its process died') AS detail,
    audit.signature(detail) AS signature,
    IF(status = 'lost', 'Look in that node''s log for a kill, such as one for lack of memory.',
        'The replay has its traceback. verl leaves the whole group out of the step, or fails the step.') AS advice
FROM stored.trajectories
WHERE status IN ('error', 'lost')
