-- Each turn's whole prompt, rebuilt from the deltas. It is NULL from a turn on whose predecessor is not on record,
-- and where the ids were pruned or never known.
CREATE VIEW prompts AS
SELECT run, trajectory_id, turn, CASE WHEN len(history) = turn + 1 AND len(ids) >= prompt_tokens THEN ids[:prompt_tokens] END AS prompt_ids
FROM (
    SELECT *, list_reduce(history, lambda context, next: {shared: 0, ids: context.ids[:next.shared] || next.ids}).ids AS ids
    FROM (
        SELECT
            run, trajectory_id, turn, prompt_tokens,
            list({shared: shared_tokens, ids: list_concat(new_prompt_ids, output_ids)})
                OVER (PARTITION BY run, trajectory_id ORDER BY turn) AS history
        FROM stored.turns
    )
);
