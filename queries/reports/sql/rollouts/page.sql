SELECT trajectory_id
FROM (#include reports/rollouts/matching)
ORDER BY rank, step DESC NULLS LAST, started_at DESC, trajectory_id
LIMIT $page_size OFFSET $offset
