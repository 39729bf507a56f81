-- Groups that teach nothing
SELECT step, group_id, any_value(reward) AS reward, count(*) AS rollouts
FROM trajectories
WHERE NOT validate
GROUP BY step, group_id
HAVING count(*) > 1 AND min(reward) = max(reward)
ORDER BY step DESC
