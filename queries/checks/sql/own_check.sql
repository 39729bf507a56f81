SELECT
    run, step, trajectory_id, 'own_' || severity AS kind, name AS signature,
    concat_ws(': ', name || ' is ' || left(value, 200), note) AS detail
FROM stored.latest_labels
SEMI JOIN stored.trajectories USING (run, trajectory_id)
WHERE severity IS NOT NULL
