SELECT trajectory_id, writer
FROM trajectories
WHERE run = $run AND step IS NOT DISTINCT FROM $step
    AND status = 'ok' AND fate IS NULL AND NOT validate AND group_id IS NOT NULL AND rollout_n IS NOT NULL
