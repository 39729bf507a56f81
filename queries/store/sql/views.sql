-- The public views. docs/queries.md describes their columns.

-- A resumed job can roll a group out again under the same id. An update is then about the latest rollout before it.
CREATE VIEW updates AS
SELECT
    run, trajectory_id, rollout.step, trained.step AS trained_step, group_id, rollout_n, sequence, recorded_at,
    trained_tokens, mask_edges, trained.reward, advantage, advantages, logprobs, divergences, worst_tokens, worst_gaps
FROM stored.updates AS trained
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

CREATE VIEW turns AS
SELECT
    run, trajectory_id, step, turn, status, prompt_tokens, output_tokens, shared_tokens, new_prompt_ids, output_ids,
    logprobs, prompt_text, output_text, started_at, ended_at, error, traceback, metadata::JSON AS metadata, span_id,
    -- The versions of the weights that began and finished the reply. They differ if it was resumed after an update.
    try_cast(coalesce(metadata ->> '$.extra_fields.min_global_steps', metadata ->> '$.extra_fields.global_steps') AS BIGINT)
        AS first_weights,
    try_cast(coalesce(metadata ->> '$.extra_fields.max_global_steps', metadata ->> '$.extra_fields.global_steps') AS BIGINT)
        AS weights
FROM stored.turns;

-- Each turn's whole prompt, rebuilt from the deltas. It is NULL from a turn on whose predecessor is not on record,
-- and where the ids were pruned or never known.
CREATE VIEW prompts AS
SELECT run, trajectory_id, turn, CASE WHEN len(history) = turn + 1 AND len(ids) >= prompt_tokens THEN ids[:prompt_tokens] END AS prompt_ids
FROM (
    SELECT *, list_reduce(history, lambda context, next: {shared: 0, ids: context.ids[:next.shared] || next.ids}).ids AS ids
    FROM (
        SELECT
            run, trajectory_id, turn, prompt_tokens,
            list({shared: shared_tokens, ids: list_concat(new_prompt_ids, output_ids)})
                OVER (PARTITION BY run, trajectory_id ORDER BY turn) AS history
        FROM stored.turns
    )
);

CREATE VIEW tool_calls AS
SELECT
    call.run, call.trajectory_id, call.step, turn, position, tool, status, arguments, result,
    CASE WHEN delivery.span_id IS NOT NULL THEN coalesce(delivery.text, result) END AS delivered,
    reward, error, traceback, metadata::JSON AS metadata, extras::JSON AS extras, events::JSON AS events,
    started_at, ended_at, call.span_id,
    (attributes ->> '$."rollscope.mcp.server"') AS server,
    (attributes ->> '$."rollscope.attempts"')::BIGINT AS attempts,
    (attributes ->> '$."rollscope.queue_seconds"')::DOUBLE AS queue_seconds,
    (attributes ->> '$."rollscope.connect_seconds"')::DOUBLE AS connect_seconds,
    (attributes ->> '$."rollscope.call_seconds"')::DOUBLE AS call_seconds
FROM stored.tool_calls AS call
LEFT JOIN stored.deliveries AS delivery USING (run, trajectory_id, span_id);

CREATE VIEW compressions AS
SELECT
    run, trajectory_id, step, turn, kind, status, tokens_before, tokens_after, error, metadata::JSON AS metadata,
    started_at, ended_at, span_id
FROM stored.compressions;

CREATE VIEW rewards AS
SELECT run, trajectory_id, step, status, reward, error, traceback, metadata::JSON AS metadata, started_at, ended_at, span_id
FROM stored.rewards;

CREATE VIEW segments AS
SELECT
    run, trajectory_id, step, sequence, prompt_tokens, response_tokens,
    coalesce(list_sum(list_transform(mask_edges, lambda edge, i: IF(i % 2 = 0, edge, -edge))), 0)::BIGINT AS trained_tokens,
    metadata::JSON AS metadata
FROM stored.sequences;

CREATE VIEW sequences AS
#include store/sequences;

CREATE VIEW spans AS
SELECT
    run, trajectory_id, trajectory_id AS trace_id, span_id, parent_span_id, name, kind, step, status, started_at, ended_at,
    error, attributes::JSON AS attributes, events::JSON AS events, writer
FROM (
    SELECT *, 'trajectory' AS kind FROM stored.trajectories
    UNION ALL BY NAME SELECT *, 'generate' AS kind FROM stored.turns
    UNION ALL BY NAME SELECT *, 'tool' AS kind FROM stored.tool_calls
    UNION ALL BY NAME SELECT * REPLACE ('compression' AS kind) FROM stored.compressions
    UNION ALL BY NAME SELECT *, 'reward' AS kind FROM stored.rewards
    UNION ALL BY NAME SELECT *, 'other' AS kind FROM stored.other_spans
);

CREATE VIEW blobs AS SELECT DISTINCT ON (run, digest) run, digest, data FROM stored.blobs;

CREATE VIEW writers AS FROM stored.writers;

CREATE VIEW losses AS FROM stored.losses;

#include store/audit
