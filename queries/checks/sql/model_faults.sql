WITH examined AS (SELECT run, trajectory_id FROM stored.trajectories WHERE NOT pruned)
FROM (#include checks/parts/model_faults)
