-- How often does the model say this?
SELECT
    run, step, count(DISTINCT trajectory_id) AS rollouts,
    count(DISTINCT trajectory_id) FILTER (regexp_matches(text, '(?i)wait|sorry')) AS saying_it
FROM messages
WHERE role = 'assistant' AND NOT superseded
GROUP BY ALL
ORDER BY ALL
