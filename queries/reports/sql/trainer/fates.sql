-- For each step and fate: a row of totals with no trait, and a row for each tool and data source.
WITH rollouts AS MATERIALIZED (
    SELECT
        step, trajectory_id, coalesce(group_id, trajectory_id) AS group_id,
        coalesce(fate, IF(status = 'ok', 'unknown', 'failed')) AS fate, coalesce(output_tokens, 0) AS tokens, turns,
        IF(isfinite(reward), reward, NULL) AS reward, metadata ->> '$.dataset.data_source' AS source
    FROM stored.rollout_totals
    WHERE run = $run AND NOT validate AND NOT padding AND status <> 'running'
), traits AS (
    SELECT trajectory_id, NULL AS trait FROM rollouts
    UNION ALL
    SELECT trajectory_id, 'are from ' || source FROM rollouts WHERE source IS NOT NULL
    UNION ALL
    SELECT DISTINCT trajectory_id, 'call ' || tool FROM stored.tool_calls
    WHERE run = $run AND tool IS NOT NULL AND status NOT IN ('malformed', 'unknown_tool')
)
SELECT
    step, fate, trait, count(*) AS rollouts, count(DISTINCT group_id) AS groups, sum(tokens)::BIGINT AS tokens,
    sum(tokens::DOUBLE ** 2) AS squared_tokens, sum(turns)::BIGINT AS turns, count(reward) AS rewards,
    coalesce(sum(reward), 0) AS reward
FROM rollouts JOIN traits USING (trajectory_id)
GROUP BY step, fate, trait
