SELECT
    run, trajectory_id, step, validate, group_id, sample_index, rollout_n, agent, status, end_reason, trajectories.reward,
    error, traceback, metadata, tokenizer, epoch(ended_at - started_at) AS seconds
FROM trajectories
JOIN (SELECT run, trajectory_id, tokenizer FROM stored.trajectories WHERE trajectory_id = $id) USING (run, trajectory_id)
WHERE trajectory_id = $id
ORDER BY run
