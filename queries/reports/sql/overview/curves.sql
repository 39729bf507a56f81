SELECT
    step, validate, count(*) AS rollouts,
    avg(reward) FILTER (isfinite(reward)) AS reward,
    avg(turns) AS turns,
    avg(output_tokens) AS output_tokens,
    avg(longest_context) AS longest_context,
    avg(calls) AS tool_calls,
    sum(failed_calls) / nullif(sum(calls), 0) AS failed_call_share,
    avg((status <> 'ok')::INTEGER) AS failed_rollout_share,
    avg(compressions) AS compressions,
    epoch(max(ended_at) - min(started_at)) AS seconds,
    avg(seconds) AS rollout_seconds,
    max(seconds) AS slowest_seconds,
    histogram(coalesce(end_reason, 'unknown')) AS end_reasons,
    any_value(finished - lost < expected) AS is_partial
FROM stored.rollout_totals AS rollout
JOIN (SELECT step AS its_step, validate, finished, lost, expected FROM (#include reports/overview/progress)) USING (validate)
WHERE status <> 'running' AND NOT padding AND step IS NOT DISTINCT FROM its_step
GROUP BY step, validate
ORDER BY step, validate
