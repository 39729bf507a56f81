SELECT
    run, step, min(trajectory_id) AS trajectory_id,
    format('All {} rollouts of the step got the reward {:.4g}', count(reward), min(reward)) AS detail
FROM trajectories
WHERE NOT validate
GROUP BY run, job, step
HAVING count(reward) >= 8 AND min(reward) = max(reward) AND NOT bool_or(status = 'running')
