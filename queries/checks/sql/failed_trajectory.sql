SELECT
    run, step, trajectory_id,
    coalesce(error, 'Its end was not recorded, usually because its process died') AS detail,
    audit.signature(detail) AS signature,
    IF(status = 'lost', 'Look in that node''s log for a kill, such as one for lack of memory.', NULL) AS advice
FROM stored.trajectories
WHERE status IN ('error', 'lost')
