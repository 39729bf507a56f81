-- Reward by step
SELECT step, validate, count(*) AS rollouts, avg(reward) AS reward
FROM trajectories
GROUP BY ALL
ORDER BY ALL
