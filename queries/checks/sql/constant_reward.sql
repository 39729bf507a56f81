SELECT
    run, step, min(trajectory_id) AS trajectory_id, 'warning' AS severity, 'constant_reward' AS kind,
    format('All {} rollouts of the step got the reward {:.4g}', count(reward), min(reward)) AS detail,
    'Run the reward function on one of these answers by hand. A swallowed exception or a timeout scores everything alike.' AS advice
FROM trajectories
WHERE NOT validate
GROUP BY run, step
HAVING count(reward) >= 8 AND min(reward) = max(reward) AND NOT bool_or(status = 'running')
