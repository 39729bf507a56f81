SELECT
    step, tool, status, signature, count(*) AS count,
    max({trajectory_id: trajectory_id, turn: turn, error: error, arguments: arguments}, 3) AS examples
FROM (#include reports/tools/failed)
GROUP BY ALL
