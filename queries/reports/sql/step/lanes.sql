SELECT
    trajectory_id, group_id, sample_index, rollout_n, status, reward, writer, epoch(started_at) AS start,
    epoch(ended_at) AS "end"
FROM trajectories
WHERE validate = $validate AND started_at IS NOT NULL
