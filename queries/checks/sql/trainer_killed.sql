SELECT
    run, step, 'The trainer''s process ended during ' || arg_max(name, started_at) AS detail,
    'The trainer''s process ended during a phase' AS signature
FROM stored.phases
WHERE status IN ('lost', 'cancelled') AND name NOT IN ('fit', 'generation_paused')
GROUP BY run, job, step
