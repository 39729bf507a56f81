SELECT
    run, step, trajectory_id, turn, 'warning' AS severity, 'undeclared_compression' AS kind,
    format('The prompt differs from the previous prompt and output from token {} on', metadata ->> 'first_differing_token')
        AS detail
FROM compressions
WHERE compressions.kind = 'undeclared'
