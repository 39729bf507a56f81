SELECT status, reward, error, metadata FROM rewards WHERE run = $run AND trajectory_id = $id ORDER BY started_at
