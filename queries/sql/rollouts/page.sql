SELECT trajectory_id, step
FROM (#include rollouts/matching)
ORDER BY
    CASE $order
        WHEN 'lowest reward' THEN reward
        WHEN 'highest reward' THEN -reward
        WHEN 'slowest' THEN -epoch(ended_at - started_at)
    END NULLS LAST,
    step DESC NULLS LAST, started_at DESC, trajectory_id
LIMIT $page_size OFFSET $offset
