SELECT
    run, step, trajectory_id,
    format('None of its {} response tokens has mask 1', sum(response_tokens)) AS detail
FROM stored.sequences
SEMI JOIN (FROM stored.trajectories WHERE status = 'ok') USING (run, trajectory_id)
GROUP BY run, step, trajectory_id
HAVING max(len(mask_edges)) = 0 AND bool_and((metadata ->> 'masked') IS NULL)
