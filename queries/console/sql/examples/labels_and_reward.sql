-- Reward by label, beside the rollouts without one
SELECT run, name, value, source, count(*) AS rollouts, avg(reward) AS reward
FROM trajectories LEFT JOIN labels USING (run, trajectory_id)
GROUP BY ALL
ORDER BY ALL
