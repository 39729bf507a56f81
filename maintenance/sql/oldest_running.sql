SELECT writer, epoch(min(started_at)) AS started_at
FROM live.trajectories
WHERE run = $run AND status = 'running' AND started_at IS NOT NULL
GROUP BY writer
