FROM findings
WHERE run = $run
    AND ($step IS NULL OR step = $step)
    AND ($id IS NULL OR trajectory_id = $id)
    AND ($kind IS NULL OR kind = $kind)
ORDER BY list_position(['error', 'warning', 'info'], severity), step DESC, trajectory_id, turn, token, kind
LIMIT $limit
