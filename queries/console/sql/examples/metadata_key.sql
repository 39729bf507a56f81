-- Reward by a key of the raw metadata
SELECT metadata ->> '$.dataset.data_source' AS source, count(*) AS rollouts, avg(reward) AS reward
FROM trajectories
GROUP BY ALL
