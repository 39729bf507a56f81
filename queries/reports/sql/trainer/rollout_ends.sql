SELECT epoch(ended_at) AS "end", writer
FROM stored.trajectories
WHERE run = $run AND NOT validate AND ended_at IS NOT NULL
