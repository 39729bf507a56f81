WITH components AS (
    SELECT run, job, step, validate, trajectory_id, parts, unnest(json_keys(parts)) AS name, unnest(parts -> '$.*') AS value
    FROM (
        SELECT run, job, step, validate, trajectory_id, coalesce(metadata -> 'reward_extra_info', metadata::JSON) AS parts
        FROM stored.rewards
        JOIN (SELECT run, trajectory_id, validate FROM stored.trajectories WHERE NOT padding) USING (run, trajectory_id)
    )
    WHERE json_type(parts) = 'OBJECT'
)
SELECT
    run, step, min(trajectory_id) AS trajectory_id, name AS signature,
    format('The reward''s component {} is {} in all {} {}rollouts of the step',
        name, min(value::TEXT), count(*), IF(validate, 'validation ', '')) AS detail
FROM components
WHERE json_type(value) IN ('BIGINT', 'UBIGINT', 'DOUBLE', 'BOOLEAN')
GROUP BY run, job, step, validate, name
HAVING count(*) >= 8 AND min(value::DOUBLE) = max(value::DOUBLE)
