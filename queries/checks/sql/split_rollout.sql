SELECT
    run, step, trajectory_id, sequence, try_cast(metadata ->> 'first_turn' AS BIGINT) AS turn,
    try_cast(metadata ->> 'retokenised_at' AS BIGINT) AS token,
    format('The prompt differs from the previous prompt and reply from token {} on, so a new row starts', token) AS detail
FROM stored.sequences
WHERE contains(metadata, 'retokenised_at') AND token IS NOT NULL
