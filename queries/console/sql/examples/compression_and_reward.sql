-- Does compression cost reward?
SELECT trajectory_id IN (SELECT trajectory_id FROM compressions) AS compressed, count(*) AS rollouts, avg(reward) AS reward
FROM trajectories
GROUP BY ALL
