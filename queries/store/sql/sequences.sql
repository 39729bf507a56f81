-- Undoes tracer/sequences.py. Ids or logprobs are NULL where a turn that holds some of them was lost or pruned.
SELECT
    run, trajectory_id, step, sequence,
    CASE WHEN len(ids) = prompt_tokens + response_tokens THEN ids[:prompt_tokens] END AS prompt_ids,
    CASE WHEN len(ids) = prompt_tokens + response_tokens THEN ids[prompt_tokens + 1:] END AS response_ids,
    coalesce(response_mask, flatten([
        list_resize([]::TINYINT[], edges[i + 1] - edges[i], ((i + 1) % 2)::TINYINT) FOR i IN range(1, len(edges))
    ])) AS response_mask,
    CASE
        WHEN logprob_turns IS NULL THEN logprobs
        WHEN len(logprob_turns) = coalesce(len(borrowed_logprobs), 0) THEN list_resize(
            list_reduce(
                list_prepend({start: 0, logprobs: []::FLOAT[]}, borrowed_logprobs),
                lambda done, next: {start: 0, logprobs: list_resize(done.logprobs, next.start, 0::FLOAT) || next.logprobs}
            ).logprobs,
            logprob_count, 0::FLOAT
        )
    END AS logprobs,
    metadata::JSON AS metadata
FROM (
    SELECT
        *, list_concat(flatten(borrowed_ids), new_ids) AS ids, list_concat([0], mask_edges, [mask_length]) AS edges
    FROM stored.sequences
    LEFT JOIN (
        SELECT
            run, trajectory_id, sequence,
            list(list_concat(new_prompt_ids, output_ids)[covered - shared_tokens + 1 : reach - shared_tokens] ORDER BY turn)
                FILTER (reach > covered) AS borrowed_ids,
            list({start: turn_prompt_tokens - prompt_tokens, logprobs: logprobs[:reach - turn_prompt_tokens]} ORDER BY turn)
                FILTER (list_contains(logprob_turns, turn) AND logprobs IS NOT NULL) AS borrowed_logprobs
        FROM (
            SELECT
                run, trajectory_id, sequence, s.prompt_tokens, logprob_turns, turn, t.prompt_tokens AS turn_prompt_tokens,
                shared_tokens, new_prompt_ids, output_ids, t.logprobs,
                matched[turn + 1] AS reach, coalesce(list_max(matched[:turn]), 0) AS covered
            FROM stored.sequences AS s
            JOIN stored.turns AS t USING (run, trajectory_id)
        )
        GROUP BY run, trajectory_id, sequence
    ) USING (run, trajectory_id, sequence)
)
