SELECT
    run, step, trajectory_id, turn, 'info' AS severity, 'undelivered_result' AS kind, tool AS signature,
    format('{}: the tool ran, and the model was never shown its result', tool) AS detail,
    'If the rollout ended there, raise data.max_response_length. If a compression took it, set keep_last_n_observations to 1 or more.'
        AS advice
FROM stored.tool_calls
SEMI JOIN (FROM stored.trajectories WHERE status = 'ok' AND end_reason <> 'env_done') USING (run, trajectory_id)
ANTI JOIN stored.deliveries USING (run, trajectory_id, span_id)
WHERE status = 'ok' AND result IS NOT NULL
