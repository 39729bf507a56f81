SELECT
    run, step, trajectory_id, turn, (metadata ->> 'first_differing_token')::BIGINT AS token,
    'warning' AS severity, 'undeclared_compression' AS kind,
    format('The prompt differs from the previous prompt and output from token {} on', token) AS detail,
    'Extend the ids that the server returned, and do not render the chat again. If the rewrite is meant, declare it with trajectory.compression().'
        AS advice
FROM stored.compressions
WHERE compressions.kind = 'undeclared'
