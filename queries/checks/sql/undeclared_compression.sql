SELECT
    run, step, trajectory_id, turn, (metadata ->> 'first_differing_token')::BIGINT AS token,
    format('The prompt differs from the previous prompt and output from token {} on', token) AS detail
FROM stored.compressions
WHERE compressions.kind = 'undeclared'
