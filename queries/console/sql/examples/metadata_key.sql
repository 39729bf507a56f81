-- Reward by a key of the raw metadata
SELECT run, metadata ->> '$.dataset.data_source' AS source, count(*) AS rollouts, avg(reward) AS reward
FROM trajectories
WHERE NOT superseded
GROUP BY ALL
ORDER BY ALL
