SELECT
    step, CASE WHEN status NOT IN ('unknown_tool', 'malformed') THEN tool END AS tool, status,
    -- Numbers and ids vary within one cause, but an HTTP status is the cause.
    regexp_replace(message, '\b[0-9a-f-]{8,}\b|\d+(\.\d+)?', '#', 'g')
        || regexp_extract(message, '(?i)(?:HTTP|status|code|error)\W{1,3}([45]\d\d)\b', 1) AS signature,
    count(*) AS count,
    max({trajectory_id: trajectory_id, turn: turn, error: left(error, 400), arguments: left(arguments, 400)}, 3) AS examples
FROM (SELECT *, left(split_part(coalesce(error, ''), chr(10), 1), 160) AS message FROM stored.tool_calls)
WHERE status NOT IN ('ok', 'running')
GROUP BY ALL
