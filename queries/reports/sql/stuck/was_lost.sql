SELECT span_id
FROM (SELECT run, span_id, status FROM spans UNION ALL SELECT run, span_id, status FROM stored.phases)
WHERE run = $run AND span_id = $span AND status = 'lost'
