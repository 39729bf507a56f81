SELECT DISTINCT trajectory_id FROM stored.trajectories WHERE starts_with(trajectory_id, $prefix) ORDER BY ALL LIMIT 5
