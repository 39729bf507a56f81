CREATE VIEW tool_calls AS
SELECT
    call.run, call.trajectory_id, call.step, turn, position, tool, status, arguments, result,
    CASE WHEN delivery.span_id IS NOT NULL THEN coalesce(delivery.text, result) END AS delivered,
    reward, error, traceback, metadata::JSON AS metadata, extras::JSON AS extras, events::JSON AS events,
    started_at, ended_at, call.span_id,
    (attributes ->> '$."rollscope.mcp.server"') AS server,
    (attributes ->> '$."rollscope.attempts"')::BIGINT AS attempts,
    (attributes ->> '$."rollscope.queue_seconds"')::DOUBLE AS queue_seconds,
    (attributes ->> '$."rollscope.connect_seconds"')::DOUBLE AS connect_seconds,
    (attributes ->> '$."rollscope.call_seconds"')::DOUBLE AS call_seconds,
    source
FROM (
    -- As a subquery, it reads only the long results of the rows that a query keeps, and none unless it selects them.
    SELECT * REPLACE (
        coalesce((SELECT any_value(text) FROM stored.long_results WHERE digest = result_digest), result) AS result
    )
    FROM stored.tool_calls
) AS call
LEFT JOIN stored.deliveries AS delivery USING (run, trajectory_id, span_id);

CREATE VIEW compressions AS
SELECT
    run, trajectory_id, step, turn, kind, status, tokens_before, tokens_after, error, metadata::JSON AS metadata,
    started_at, ended_at, span_id
FROM stored.compressions;
