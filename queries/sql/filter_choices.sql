SELECT
    coalesce(list_sort(list(DISTINCT step) FILTER (step IS NOT NULL)), []) AS steps,
    coalesce(list_sort(list(DISTINCT status)), []) AS statuses,
    coalesce(list_sort(list(DISTINCT end_reason) FILTER (end_reason IS NOT NULL)), []) AS end_reasons,
    (SELECT coalesce(list_sort(list(DISTINCT status)), []) FROM stored.tool_calls WHERE run = $run) AS call_statuses
FROM trajectories
WHERE run = $run
