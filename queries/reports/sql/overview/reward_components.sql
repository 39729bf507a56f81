SELECT step, validate, part.key AS name, avg(TRY_CAST(part.value AS DOUBLE)) AS mean
FROM (
    SELECT step, validate, metadata -> '$.reward_extra_info' AS parts FROM stored.trajectories
    WHERE step IS NOT NULL AND NOT padding AND json_type(parts) = 'OBJECT'
), json_each(parts) AS part
WHERE part.type IN ('DOUBLE', 'BIGINT', 'UBIGINT', 'BOOLEAN')
GROUP BY ALL
ORDER BY ALL
