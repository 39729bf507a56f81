-- For each rollout of `examined`, the fault of the model's that best explains a failure, if it has one.
SELECT run, trajectory_id, arg_min(cause, list_position(
    ['nan_logprobs', 'degenerate_repetition', 'unread_call', 'malformed_call', 'out_of_budget'], cause
)) AS cause
FROM (
    SELECT run, trajectory_id, kind AS cause FROM (#include checks/parts/model_faults)
    UNION ALL
    SELECT run, trajectory_id, IF(end_reason = 'response_length', 'out_of_budget', 'malformed_call')
    FROM stored.trajectories SEMI JOIN examined USING (run, trajectory_id)
    WHERE end_reason IN ('response_length', 'malformed_tool_call')
)
GROUP BY run, trajectory_id
