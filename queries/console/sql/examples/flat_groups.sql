-- Groups that teach nothing
SELECT run, step, group_id, any_value(reward) AS reward, count(*) AS rollouts
FROM trajectories
WHERE NOT validate AND NOT superseded
GROUP BY run, step, group_id
HAVING count(*) > 1 AND min(reward) = max(reward)
ORDER BY run, step DESC
