-- The groups with unfinished rollouts, in the step of the given trajectory.
WITH rollouts AS (SELECT trajectory_id, step, validate, group_id, status FROM stored.trajectories WHERE run = $run)
SELECT
    group_id, count(*) FILTER (status IN ('running', 'lost')) AS unfinished, count(*) AS rollouts,
    count(*) OVER () AS groups_in_step
FROM rollouts
SEMI JOIN (FROM rollouts WHERE trajectory_id = $id) AS given
    ON rollouts.step IS NOT DISTINCT FROM given.step AND rollouts.validate = given.validate
GROUP BY group_id
QUALIFY unfinished > 0
ORDER BY unfinished DESC, group_id
