SELECT
    trajectory_id, turn, kind, status, tokens_before, tokens_after, error, metadata, epoch(started_at) AS started_at,
    epoch(ended_at - started_at) AS seconds
FROM compressions
WHERE trajectory_id IN (SELECT unnest($among::TEXT[]))
ORDER BY started_at
