-- Does compression cost reward?
SELECT
    run, trajectory_id IN (SELECT trajectory_id FROM compressions) AS compressed, count(*) AS rollouts,
    avg(reward) AS reward
FROM trajectories
WHERE NOT superseded
GROUP BY ALL
ORDER BY ALL
