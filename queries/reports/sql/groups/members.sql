SELECT
    run, trajectory_id, step, validate, group_id, sample_index, rollout_n, agent, status, end_reason, reward, advantage,
    pruned, error, traceback, metadata, tokenizer, epoch(started_at) AS started_at, epoch(ended_at - started_at) AS seconds
FROM trajectories
JOIN (SELECT trajectory_id, tokenizer FROM stored.trajectories) USING (trajectory_id)
WHERE group_id = $group_id AND validate = $validate AND NOT padding
ORDER BY rollout_n, started_at, trajectory_id
