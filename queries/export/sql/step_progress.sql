SELECT
    step, validate, job, finished + running AS rollouts, running,
    IF(validate, is_announced AND finished = expected, coalesce(step IN (SELECT trained_step FROM updates), false))
        OR coalesce(step < max(step) OVER (), false) AS is_over
FROM (#include reports/overview/progress)
ORDER BY step NULLS FIRST, validate
