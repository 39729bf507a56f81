SELECT trajectory_id, coalesce(turn + 1, 0) AS next_turn, result, delivery.text AS delivered
FROM (FROM stored.tool_calls WHERE run = $run AND step IS NOT DISTINCT FROM $step)
LEFT JOIN (
    FROM stored.deliveries WHERE run = $run AND step IS NOT DISTINCT FROM $step AND text IS NOT NULL
) AS delivery USING (trajectory_id, span_id)
WHERE (contains(result, $mask) OR contains(delivery.text, $mask)) AND trajectory_id IN (SELECT unnest($ids::TEXT[]))
