SELECT
    run, step, trajectory_id, turn, tool AS signature,
    format('{}: the tool ran, and the model was never shown its result', tool) AS detail
FROM stored.tool_calls
SEMI JOIN (FROM stored.trajectories WHERE status = 'ok' AND end_reason <> 'env_done') USING (run, trajectory_id)
ANTI JOIN stored.deliveries USING (run, trajectory_id, span_id)
WHERE status = 'ok' AND result IS NOT NULL
