WITH trained AS (
    SELECT
        run, trajectory_id, turn, sum(stop - start) AS tokens, min(start) > min(reply_start) AS starts_late,
        IF(starts_late, min(reply_start), max(stop) FILTER (start = reply_start)) AS first_untrained
    FROM audit.trained_replies GROUP BY run, trajectory_id, turn
), placed AS (
    SELECT
        run, trajectory_id, turn, arg_max(sequence, (stop, -sequence)) AS sequence,
        max(stop - start) FILTER (stop > start AND stop = sequence_tokens) AS until_the_end,
        bool_or(stop < sequence_tokens AND stop + 2 >= start + output_tokens) AS is_followed
    FROM audit.replies GROUP BY run, trajectory_id, turn
)
SELECT
    run, step, trajectory_id, sequence, turn, coalesce(first_untrained, prompt_tokens) AS token,
    format('Only {} of the {} tokens that the model generated train under their own context', coalesce(tokens, 0), output_tokens)
        AS detail
FROM stored.turns
JOIN (SELECT run, trajectory_id, end_reason FROM stored.trajectories WHERE status = 'ok') USING (run, trajectory_id)
SEMI JOIN (FROM audit.sequences WHERE len(mask_edges) > 0) USING (run, trajectory_id)
LEFT JOIN placed USING (run, trajectory_id, turn)
LEFT JOIN trained USING (run, trajectory_id, turn)
WHERE starts_late OR coalesce(tokens, 0) < CASE
    WHEN is_followed THEN output_tokens - 2  -- A token builder may take the last two off, and add its own with mask 0.
    WHEN end_reason IN ('response_length', 'env_done') THEN coalesce(until_the_end, output_tokens)
    ELSE output_tokens
END
