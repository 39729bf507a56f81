SELECT
    run, step, trajectory_id, sequence, prompt_tokens + least(response_tokens, mask_length, logprob_count) AS token,
    format('The response has {} ids, {} mask values and {} logprobs',
        response_tokens, mask_length, coalesce(logprob_count::TEXT, 'no')) AS detail
FROM stored.sequences
WHERE mask_length <> response_tokens OR logprob_count <> response_tokens
