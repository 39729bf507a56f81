SELECT turn, kind, tokens_before, tokens_after, error, metadata
FROM compressions
WHERE run = $run AND trajectory_id = $id
ORDER BY started_at
