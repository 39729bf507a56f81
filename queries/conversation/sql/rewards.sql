SELECT status, reward, error, traceback, metadata, epoch(started_at) AS started_at, epoch(ended_at - started_at) AS seconds
FROM rewards
WHERE trajectory_id = $id
ORDER BY started_at
