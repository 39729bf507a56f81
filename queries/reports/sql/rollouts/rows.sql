SELECT
    trajectory_id, step, validate, group_id, sample_index, rollout_n, status, end_reason, reward, advantage, pruned,
    seconds, turns, output_tokens, failed_calls, compressions
FROM stored.rollout_totals
WHERE trajectory_id IN (SELECT unnest($among::TEXT[]))
