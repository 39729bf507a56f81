SELECT step, count(*) AS count, list(rank) FILTER ($order <> 'newest') AS ranks
FROM (#include reports/rollouts/matching)
GROUP BY step
