SELECT
    run, step, trajectory_id, format('The reward is {}', reward) AS detail
FROM trajectories
WHERE NOT isfinite(reward)
