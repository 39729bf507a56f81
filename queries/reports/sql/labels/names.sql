SELECT name, source, sum(rollouts)::BIGINT AS rollouts, arg_max(value, rollouts, 20) AS "values"
FROM (SELECT name, source, value::TEXT AS value, count(*) AS rollouts FROM labels GROUP BY ALL)
GROUP BY name, source
ORDER BY name, source
