SELECT
    run, step, trajectory_id, turn, 'info' AS severity, 'undelivered_result' AS kind,
    format('{}: the tool ran, and the model was never shown its result', tool) AS detail
FROM tool_calls
SEMI JOIN (FROM stored.trajectories WHERE status = 'ok' AND end_reason <> 'env_done') USING (run, trajectory_id)
WHERE status = 'ok' AND result IS NOT NULL AND delivered IS NULL
