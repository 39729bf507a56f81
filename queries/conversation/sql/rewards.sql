SELECT
    trajectory_id, status, reward, error, traceback, metadata, epoch(started_at) AS started_at,
    epoch(ended_at - started_at) AS seconds
FROM rewards
WHERE trajectory_id IN (SELECT unnest($among::TEXT[]))
ORDER BY started_at
