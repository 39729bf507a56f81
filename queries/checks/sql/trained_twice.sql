WITH by_sequence AS (
    SELECT
        run, step, trajectory_id, turn, sequence, output_tokens, min(start) AS token, sum(stop - start) AS tokens,
        -- Turns with the same prompt may well give the same reply, and each may then train once.
        count(*) OVER (PARTITION BY run, trajectory_id, sequence, reply_start) AS twins
    FROM audit.trained_replies
    SEMI JOIN (FROM stored.sequences WHERE sequence > 0) USING (run, trajectory_id)
    GROUP BY run, step, trajectory_id, turn, sequence, output_tokens, reply_start
)
SELECT
    run, step, trajectory_id, turn, max(sequence) AS sequence, arg_max(token, by_sequence.sequence) AS token,
    format('This reply has mask 1 in the sequences {}', list(by_sequence.sequence ORDER BY by_sequence.sequence)) AS detail
FROM by_sequence
GROUP BY run, step, trajectory_id, turn, output_tokens
HAVING sum(tokens) > output_tokens * max(twins)
