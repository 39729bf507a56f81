FROM findings
WHERE ($kind IS NULL OR kind = $kind) AND list_position($steps, step) > 0
ORDER BY list_position(['error', 'warning', 'info'], severity), trajectory_id, group_id, turn, token
