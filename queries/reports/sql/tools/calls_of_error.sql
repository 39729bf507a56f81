SELECT step, trajectory_id, turn, error, arguments
FROM (#include reports/tools/failed)
WHERE tool IS NOT DISTINCT FROM $tool AND status = $status AND signature = $signature
ORDER BY step DESC NULLS LAST, trajectory_id, turn, position
LIMIT $limit OFFSET $offset
