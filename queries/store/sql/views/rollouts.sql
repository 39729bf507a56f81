-- A resumed job can roll a group out again under the same id. An update is then about the latest rollout before it.
CREATE VIEW updates AS
SELECT
    run, rollout.trajectory_id, rollout.step, trained.step AS trained_step, group_id, rollout_n, sequence, recorded_at,
    trained_tokens, mask_edges, trained.reward, advantage, advantages, logprobs, divergences, worst_tokens, worst_gaps
FROM (FROM stored.updates WHERE fate = 'trained') AS trained
JOIN (FROM stored.trajectories WHERE status = 'ok' AND NOT validate) AS rollout USING (run, group_id, rollout_n)
WINDOW candidates AS (PARTITION BY run, group_id, rollout_n, sequence, recorded_at)
QUALIFY started_at IS NOT DISTINCT FROM
    coalesce(max(started_at) FILTER (started_at <= recorded_at) OVER candidates, min(started_at) OVER candidates);

CREATE VIEW trajectories AS
SELECT
    run, trajectory_id, step, validate, padding, group_id, sample_index, rollout_n, agent, status,
    CASE WHEN status = 'lost' THEN 'lost' ELSE end_reason END AS end_reason,
    -- With a colocated reward model, only the trainer ever sees the reward.
    coalesce(rollout.reward, trained.reward) AS reward, advantage,
    started_at, ended_at, error, traceback, metadata::JSON AS metadata, pruned, writer
FROM stored.trajectories AS rollout
LEFT JOIN (
    SELECT
        run, trajectory_id, arg_max(reward, sequence) AS reward,
        CASE WHEN min(advantage) = max(advantage) THEN min(advantage) ELSE weighted_avg(advantage, trained_tokens) END
            AS advantage
    FROM updates
    GROUP BY run, trajectory_id
) AS trained USING (run, trajectory_id);
