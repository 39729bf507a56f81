-- Reward by label
SELECT run, name, value, source, count(*) AS rollouts, avg(reward) AS reward
FROM labels JOIN trajectories USING (run, trajectory_id)
GROUP BY ALL
ORDER BY ALL
