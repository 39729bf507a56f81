SELECT
    run, step, trajectory_id, sequence, prompt_tokens + least(response_tokens, mask_length, logprob_count) AS token,
    'error' AS severity, 'misaligned_sequence' AS kind,
    format('The response has {} ids, {} mask values and {} logprobs',
        response_tokens, mask_length, coalesce(logprob_count::TEXT, 'no')) AS detail,
    'Extend and cut response_ids, response_mask and response_logprobs together. Tool tokens need a logprob of 0.' AS advice
FROM stored.sequences
WHERE mask_length <> response_tokens OR logprob_count <> response_tokens
