SELECT
    run, step, trajectory_id, 'error' AS severity, 'invalid_reward' AS kind, format('The reward is {}', reward) AS detail,
    'Have the reward function return a finite number. This one spoils the advantages of its whole group.' AS advice
FROM trajectories
WHERE NOT isfinite(reward)
