SELECT
    run, trajectory_id, step, validate, group_id, sample_index, rollout_n, agent, status, end_reason, reward, advantage,
    pruned, error, traceback, metadata, tokenizer, job, superseded, fate, epoch(started_at) AS started_at,
    epoch(ended_at - started_at) AS seconds
FROM trajectories
JOIN (SELECT run, trajectory_id, tokenizer FROM stored.trajectories) USING (run, trajectory_id)
WHERE trajectory_id IN (SELECT unnest($among::TEXT[]))
ORDER BY run, started_at, trajectory_id
