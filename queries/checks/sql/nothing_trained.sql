SELECT
    run, step, trajectory_id, 'warning' AS severity, 'nothing_trained' AS kind,
    format('None of its {} response tokens has mask 1', sum(response_tokens)) AS detail,
    'Unless the loop masks such rollouts on purpose, give mask 1 to the ids that generate() returned.' AS advice
FROM stored.sequences
SEMI JOIN (FROM stored.trajectories WHERE status = 'ok') USING (run, trajectory_id)
GROUP BY run, step, trajectory_id
HAVING max(len(mask_edges)) = 0
