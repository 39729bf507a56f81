-- Each row carries what it needs from its rollout, so that rows can stream in any order.
WITH wanted AS MATERIALIZED (
    SELECT unnest($ids::TEXT[]) AS trajectory_id
), rollouts AS MATERIALIZED (
    SELECT trajectory_id, agent, validate, group_id, rollout_n, sample_index, tokenizer
    FROM stored.trajectories SEMI JOIN wanted USING (trajectory_id)
    WHERE run = $run AND step IS NOT DISTINCT FROM $step
), generated AS NOT MATERIALIZED (
    FROM stored.turns SEMI JOIN wanted USING (trajectory_id) WHERE run = $run AND step IS NOT DISTINCT FROM $step
), exchanges AS (
    SELECT
        trajectory_id, sum(output_tokens)::BIGINT AS output_tokens, count(*) AS turns,
        any_value(IF($content, new_prompt_ids, NULL)) FILTER (turn = 0) AS new_prompt_ids,
        any_value(IF($content, prompt_text, NULL)) FILTER (turn = 0) AS prompt_text,
        arg_max(IF($content, output_ids, NULL), turn) AS output_ids, arg_max(IF($content, output_text, NULL), turn) AS output_text
    FROM generated GROUP BY trajectory_id
), compressed AS (
    SELECT
        trajectory_id, count(*) AS compressions, arg_max(kind, turn) AS compression,
        arg_max(tokens_before, turn) AS tokens_before, arg_max(tokens_after, turn) AS tokens_after,
        arg_max_null(metadata ->> '$.summary', turn) AS summary
    FROM stored.compressions WHERE run = $run AND step IS NOT DISTINCT FROM $step GROUP BY trajectory_id
), outcomes AS (
    SELECT trajectory_id, end_reason, reward, advantage FROM trajectories WHERE run = $run AND step IS NOT DISTINCT FROM $step
), every_span AS (
    SELECT 'trajectory' AS kind, *
    FROM (SELECT * EXCLUDE (end_reason, reward) FROM stored.trajectories WHERE run = $run AND step IS NOT DISTINCT FROM $step)
    JOIN outcomes USING (trajectory_id)
    LEFT JOIN exchanges USING (trajectory_id)
    LEFT JOIN compressed USING (trajectory_id)
    UNION ALL BY NAME
    SELECT 'generate' AS kind, * EXCLUDE (metadata), metadata ->> '$.stop_reason' AS stop_reason FROM generated
    UNION ALL BY NAME
    SELECT 'tool' AS kind, call.*, delivery.text AS delivered
    FROM (FROM stored.tool_calls WHERE run = $run AND step IS NOT DISTINCT FROM $step) AS call
    LEFT JOIN (
        FROM stored.deliveries WHERE run = $run AND step IS NOT DISTINCT FROM $step AND text IS NOT NULL
    ) AS delivery USING (trajectory_id, span_id)
    UNION ALL BY NAME
    SELECT * REPLACE ('compression' AS kind), kind AS compression, metadata ->> '$.summary' AS summary
    FROM stored.compressions WHERE run = $run AND step IS NOT DISTINCT FROM $step
    UNION ALL BY NAME
    SELECT 'reward' AS kind, * FROM stored.rewards WHERE run = $run AND step IS NOT DISTINCT FROM $step
    UNION ALL BY NAME
    SELECT 'other' AS kind, * FROM stored.other_spans WHERE run = $run AND step IS NOT DISTINCT FROM $step
)
SELECT
    kind, trajectory_id, span_id, parent_span_id, name, step, status, writer, error, traceback, attributes, events,
    epoch_us(started_at) AS started_at, epoch_us(ended_at) AS ended_at,
    rollouts.agent, rollouts.validate, rollouts.group_id, rollouts.rollout_n, rollouts.sample_index, rollouts.tokenizer,
    turn, turns, end_reason, reward, advantage, shared_tokens, output_tokens, stop_reason,
    compressions, compression, tokens_before, tokens_after,
    IF($content, COLUMNS(['new_prompt_ids', 'output_ids', 'prompt_text', 'output_text']), NULL) AS "\0",
    IF($content, COLUMNS(['arguments', 'result', 'delivered', 'summary', 'metadata']), NULL) AS "\0"
FROM every_span
JOIN rollouts USING (trajectory_id)
