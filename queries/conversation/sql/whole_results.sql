SELECT trajectory_id, span_id, coalesce(whole, result) AS result, shown
FROM (FROM stored.tool_calls WHERE list_contains($spans::TEXT[], span_id) AND list_contains($among::TEXT[], trajectory_id))
LEFT JOIN (
    SELECT digest AS result_digest, any_value(text) AS whole
    FROM stored.long_results WHERE list_contains($digests::TEXT[], digest) GROUP BY digest
) USING (result_digest)
LEFT JOIN (
    SELECT trajectory_id, span_id, text AS shown FROM stored.deliveries WHERE list_contains($spans::TEXT[], span_id)
) USING (trajectory_id, span_id)
