SELECT DISTINCT step, 'end_reason' AS filter, end_reason AS value FROM stored.trajectories WHERE end_reason IS NOT NULL
UNION ALL
-- A model can make up any number of tool names.
SELECT DISTINCT step, 'tool', tool FROM stored.tool_calls WHERE status NOT IN ('unknown_tool', 'malformed') AND tool IS NOT NULL
