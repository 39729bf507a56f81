-- What the model did wrong in the rollouts of a table called `examined`. Each reply is decoded once.
WITH replies AS (
    SELECT
        run, step, trajectory_id, context, turn, logprobs, output_text AS said,
        audit.without_calls(said) AS prose,
        EXISTS (
            FROM stored.tool_calls AS call
            WHERE call.run = reply.run AND call.trajectory_id = reply.trajectory_id AND call.turn = reply.turn
        ) AS has_call,
        right(said[:-24], 12000) AS tail  -- without the closing token
    FROM (FROM turns SEMI JOIN examined USING (run, trajectory_id)) AS reply
), signs AS MATERIALIZED (
    SELECT
        run, step, trajectory_id, context, turn, len(logprobs) AS tokens,
        CASE WHEN NOT isfinite(list_sum(logprobs)) THEN len([p FOR p IN logprobs IF NOT isfinite(p)]) END AS bad_logprobs,
        CASE WHEN length(tail) >= 280 THEN string_split(tail, right(tail, 40)) END AS between_repeats,
        CASE WHEN len(between_repeats) > 4 THEN length(between_repeats[-2]) + 40 END AS period,
        greatest(4 * period, 240) AS looped,
        CASE WHEN period IS NOT NULL AND length(tail) >= looped + period AND right(tail, looped) = right(tail[:-period - 1], looped)
            THEN left(right(tail, period), 60) END AS repeated,
        audit.calls_in_reasoning(prose) AS calls_in_reasoning,
        [
            {tag: regexp_extract(block, '^<(\w+)', 1), text: trim(regexp_extract(block, '(?s)^<[^>]*>(.*)<', 1), e' \n')}
            FOR block IN regexp_extract_all(prose, '(?s)<(?:tool|function)_(?:response|results?|output)\b[^<>]*>.*?</(?:tool|function)_\w+>|<(?:observation|information|interpreter|output|result)>.*?</(?:observation|information|interpreter|output|result)>')
        ] AS blocks,
        regexp_matches(prose, '\x01\s*<(?:tool_response|\|observation\|)>\s*[^\s<]|(?m)^Action:.*\n(?:.*\n)?Observation: *[^\s<]') AS answers_itself,
        list_distinct([  -- These patterns cost more than all the rest, so they are kept for the replies that need them.
            regexp_extract(regexp_replace(said, '(?s)^.*</think>', ''), pattern, 1) FOR pattern IN IF(NOT has_call AND regexp_matches(said, 'name|function|call|CALLS|Action|\w\(\w+='), [
                '["''](?:name|tool|tool_name|function)["'']\s*:\s*["'']([\w.-]+)["'']\s*,\s*["''](?:arguments|parameters|args|input)["'']',
                '["''](?:arguments|parameters)["'']\s*:\s*\{.*\}\s*,\s*["'']name["'']\s*:\s*["'']([\w.-]+)',
                '(?:<function=|<invoke name="|\bto=functions\.|<tool_call>\s*|\[TOOL_CALLS\]\s*|<\|tool_call>call:|(?m)^Action: *)([A-Za-z_][\w.-]*)',
                '^\W*(?:python_tag\W+)?([A-Za-z_][\w.]*)\(\w+=.*\)\]?\s*(?:<[^<>]*>\s*)*$'
            ], [])
        ]) AS called_names
    FROM replies
), results AS MATERIALIZED (
    SELECT
        run, call.step, trajectory_id, turn, coalesce(delivery.text, result) AS text,
        result_digest IS NOT NULL AND delivery.text IS NULL AS is_preview  -- The rest of a long result is not loaded.
    FROM stored.tool_calls AS call
    LEFT JOIN stored.deliveries AS delivery USING (run, trajectory_id, span_id)
    SEMI JOIN (FROM signs WHERE len(blocks) > 0) USING (run, trajectory_id)
), unread AS MATERIALIZED (
    -- A reply that nothing follows, and that holds no call on record. Single-turn training scores such text as it is.
    SELECT run, step, trajectory_id, context, turn, unnest(called_names) AS name
    FROM (FROM signs QUALIFY turn = max(turn) OVER (PARTITION BY run, trajectory_id, context))
    SEMI JOIN (
        FROM stored.trajectories WHERE status = 'ok' AND agent <> 'single_turn_agent' AND end_reason <> 'response_length'
    ) USING (run, trajectory_id)
    WHERE context = 0
), offers AS MATERIALIZED (
    SELECT run, trajectory_id, coalesce(prompt_text, stored.reply_text(run, step, trajectory_id, NULL, new_prompt_ids)) AS prompt
    FROM (FROM stored.turns WHERE turn = 0) SEMI JOIN (FROM unread WHERE name <> '') USING (run, trajectory_id)
)
SELECT
    run, step, trajectory_id, turn, 'nan_logprobs' AS kind, NULL AS signature,
    format('{} of the reply''s {} logprobs are NaN, infinite or missing', bad_logprobs, tokens) AS detail
FROM signs WHERE bad_logprobs > 0
UNION ALL
SELECT run, step, trajectory_id, turn, 'degenerate_repetition', NULL, format('The reply ends in a loop, repeating "{}"', repeated)
FROM signs WHERE repeated IS NOT NULL
UNION ALL
SELECT run, signs.step, trajectory_id, turn, 'call_in_reasoning', tool, format('{}: a call that the model wrote inside its reasoning was run', tool)
FROM signs JOIN stored.tool_calls USING (run, trajectory_id, turn)
WHERE position < calls_in_reasoning AND status IN ('ok', 'error', 'timeout', 'unknown_tool')
UNION ALL
SELECT DISTINCT ON (run, trajectory_id, turn)
    run, step, trajectory_id, turn, 'invented_result', NULL,
    'The model wrote a tool''s result itself' || coalesce(format(': <{}>{}', block.tag, left(block.text, 80)), '')
FROM (SELECT run, step, trajectory_id, turn, answers_itself, unnest(IF(len(blocks) > 0, blocks, [NULL])) AS block FROM signs) AS own
WHERE answers_itself OR (
    block.text NOT IN ('', '...')
    -- A tag such as <output> is a tool's only where the step's tools use it, and to quote a real result is no fault.
    AND (regexp_matches(block.tag, '^(tool|function)_') OR (run, step, block.tag) IN (
        SELECT (run, step, regexp_extract(text, '^\s*<(\w+)>', 1)) FROM results
    ))
    AND NOT EXISTS (
        FROM results WHERE (results.run, results.trajectory_id) = (own.run, own.trajectory_id)
            AND results.turn < own.turn AND (is_preview OR contains(results.text, block.text))
    )
)
UNION ALL
SELECT DISTINCT ON (run, trajectory_id)
    run, step, trajectory_id, turn, 'unread_call', NULL, format('The reply is a call to {}, which the prompt offers, and no parser read it', name)
FROM unread JOIN offers USING (run, trajectory_id)
WHERE name <> '' AND regexp_matches(prompt, '(?i)tool|function') AND list_contains(regexp_extract_all(prompt, '[\w-]+(?:\.[\w-]+)*'), name)
