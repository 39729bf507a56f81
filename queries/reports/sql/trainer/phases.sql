SELECT
    name, status, epoch(started_at) AS start, epoch(ended_at) AS "end", error, traceback, span_id, parent_span_id, writer
FROM phases
WHERE run = $run AND step IS NOT DISTINCT FROM $step AND (name <> 'fit' OR NOT EXISTS (
    -- The whole loop is no part of a step. It is shown only for a crash that no other phase has.
    FROM phases WHERE run = $run AND step = $step AND name <> 'fit' AND status <> 'ok'
))
ORDER BY started_at
