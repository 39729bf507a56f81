CREATE VIEW turns AS
SELECT
    run, trajectory_id, step, turn, status, prompt_tokens, output_tokens, shared_tokens, new_prompt_ids, output_ids,
    logprobs, prompt_text, output_text, started_at, ended_at, error, traceback, metadata::JSON AS metadata, span_id,
    -- The versions of the weights that began and finished the reply. They differ if it was resumed after an update.
    try_cast(coalesce(metadata ->> '$.extra_fields.min_global_steps', metadata ->> '$.extra_fields.global_steps') AS BIGINT)
        AS first_weights,
    try_cast(coalesce(metadata ->> '$.extra_fields.max_global_steps', metadata ->> '$.extra_fields.global_steps') AS BIGINT)
        AS weights,
    context, CASE WHEN turns_back BETWEEN 1 AND turn THEN turn - turns_back END AS parent_turn
FROM stored.turns;
