WITH trained AS (
    SELECT
        run, trajectory_id, turn, sum(stop - start) AS tokens,
        IF(min(start) = min(reply_start), min(stop), min(reply_start)) AS first_untrained
    FROM audit.trained_replies GROUP BY run, trajectory_id, turn
), placed AS (
    SELECT
        run, trajectory_id, turn, arg_max(sequence, (stop, -sequence)) AS sequence,
        -- The response may end at its length limit, and a token builder may replace a reply's last two tokens.
        coalesce(max(stop - start) FILTER (stop > start AND (stop = sequence_tokens OR stop + 2 >= start + output_tokens)),
            max(output_tokens)) AS due
    FROM audit.replies GROUP BY run, trajectory_id, turn
)
SELECT
    run, step, trajectory_id, sequence, turn, coalesce(first_untrained, prompt_tokens) AS token,
    'warning' AS severity, 'generated_not_trained' AS kind,
    format('Only {} of the {} tokens that the model generated train under their own context', coalesce(tokens, 0), output_tokens)
        AS detail,
    'Check where the mask begins. A loop that drops or rewrites a reply must first return it in a sequence of its own.' AS advice
FROM stored.turns
SEMI JOIN (FROM stored.trajectories WHERE status = 'ok') USING (run, trajectory_id)
SEMI JOIN (FROM audit.sequences WHERE len(mask_edges) > 0) USING (run, trajectory_id)
LEFT JOIN placed USING (run, trajectory_id, turn)
LEFT JOIN trained USING (run, trajectory_id, turn)
WHERE coalesce(tokens, 0) < coalesce(due, output_tokens)
