SELECT max(step) AS step FROM (SELECT run, step FROM stored.phases UNION ALL SELECT run, step FROM stored.updates) WHERE run = $run
