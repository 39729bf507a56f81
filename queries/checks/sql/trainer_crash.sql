-- One row for each rollout that caused the crash, or one for the step where that cannot be told.
WITH first_failures AS (
    -- An error fails each phase that it passes through, the innermost first.
    SELECT run, job, step, name, coalesce(error, '') AS error, coalesce(traceback, '') AS traceback
    FROM stored.phases
    WHERE status = 'error'
    QUALIFY row_number() OVER (PARTITION BY run, job, step ORDER BY name <> 'assemble_batch', ended_at) = 1
), crashes AS MATERIALIZED (
    SELECT
        run, job, step, traceback,
        -- Ray puts the other process's whole traceback into the message.
        left(coalesce(
            IF(error LIKE 'RayTaskError%', regexp_extract_all(error, '(?m)^([\w.]+(?:Error|Exception)\b.*)$', 1)[-1], NULL),
            split_part(error, chr(10), 1)
        ), 400) AS message,
        regexp_extract_all(
            IF(error LIKE 'RayTaskError%', error, traceback), 'File "(?:[^"]*site-packages/)?([^"]*", line \d+, in .*)', 1
        )[-1] AS frame,
        format('The step died in {} with {}', IF(name = 'fit', 'the trainer''s loop', name), message) AS summary
    FROM first_failures
), rollouts AS MATERIALIZED (
    SELECT run, job, step, validate, trajectory_id, status, rollout.error, rollout.metadata, message, crashes.traceback
    FROM stored.trajectories AS rollout JOIN crashes USING (run, job, step)
), keyed AS (
    -- verl makes a column of each key of the first rollout, so all of them need the same keys.
    SELECT run, job, step, validate, trajectory_id, message, field, coalesce(json_keys(metadata, '$.' || field), []) AS keys
    FROM rollouts, (VALUES ('reward_extra_info'), ('extra_fields')) AS fields(field)
    WHERE status = 'ok'
), named_keys AS (
    SELECT run, job, step, validate, field, key, count(*) AS holders
    FROM keyed, unnest(keys) AS each(key)
    WHERE contains(message, '''' || key || '''') OR regexp_matches(message, '\b[Kk]ey ' || regexp_escape(key) || '\b')
        OR (field = 'reward_extra_info' AND contains(message, 'reward_extra_keys'))
    GROUP BY ALL
), causes AS (
    SELECT
        run, job, step, trajectory_id,
        format('This rollout''s {} lacks the key ''{}'', which {} others have', field, key, holders) AS cause,
        'Return the same keys for every rollout, on every path of the scorer and the loop.' AS advice
    FROM keyed JOIN named_keys USING (run, job, step, validate, field)
    WHERE NOT list_contains(keys, key)
    UNION ALL
    SELECT run, job, step, trajectory_id, 'This rollout raised it', NULL
    FROM rollouts
    WHERE status = 'error' AND contains(traceback, error)
    UNION ALL
    SELECT
        run, rollouts.job, rollouts.step, trajectory_id,
        format('This rollout handed over {} prompt and {} response tokens', prompt_tokens, response_tokens),
        'Keep the loop''s output within data.max_prompt_length and data.max_response_length.'
    FROM rollouts JOIN stored.sequences USING (run, trajectory_id)
    WHERE regexp_matches(message, 'Sizes of tensors must match') AND list_has_any(
        [prompt_tokens, response_tokens],
        [list_max([try_cast(size AS BIGINT) FOR size IN regexp_extract_all(message, 'size (\d+)', 1)])]
    )
)
SELECT
    crashes.run, crashes.step, trajectory_id,
    concat_ws('. ', summary || coalesce(', at ' || replace(frame, '", line ', ':'), ''), cause) AS detail,
    summary AS signature, advice
FROM crashes
LEFT JOIN (SELECT DISTINCT ON (run, trajectory_id) * FROM causes ORDER BY cause) AS causes
    ON (crashes.run, crashes.job, crashes.step) = (causes.run, causes.job, causes.step)
