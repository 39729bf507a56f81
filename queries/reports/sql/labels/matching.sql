SELECT trajectory_id, name, value, source, note
FROM labels
WHERE name = $name AND ($value IS NULL OR value::TEXT = $value::TEXT)
    AND trajectory_id IN (SELECT trajectory_id FROM stored.trajectories)
ORDER BY labelled_at
