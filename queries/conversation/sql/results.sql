-- Each call's texts. One that is longer than $long comes as its two ends, and only then has a length.
WITH deliveries AS (
    SELECT
        trajectory_id, span_id, IF(strlen(text) > $long, length(text), NULL) AS shown_length,
        IF(strlen(text) > $long, left(text, $end) || right(text, $end), text) AS shown
    FROM stored.deliveries
    WHERE trajectory_id IN (SELECT unnest($rollouts::TEXT[]))
), calls AS MATERIALIZED (
    SELECT
        trajectory_id, span_id, turn, position, source = 'inferred' AND tool = 'environment' AS is_environment, result_digest,
        coalesce(result_length, IF(strlen(result) > $long, length(result), NULL)) AS result_length,
        IF(strlen(result) > $long, left(result, $end) || right(result, $end), result) AS result
    FROM stored.tool_calls
    WHERE trajectory_id IN (SELECT unnest($rollouts::TEXT[]))
)
SELECT calls.*, shown, shown_length, deliveries.span_id IS NOT NULL AS is_delivered
FROM calls LEFT JOIN deliveries USING (trajectory_id, span_id)
