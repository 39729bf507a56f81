WITH suspect AS MATERIALIZED (
    -- A sequence names the turns whose logprobs it holds in the right place, so only the others need reading.
    SELECT run, reply.step, trajectory_id, sequence, turn, reply_start, start, stop,
        logprobs[start - prompt_tokens + 1 : stop - prompt_tokens] AS given
    FROM audit.trained_replies AS reply
    JOIN (FROM stored.sequences WHERE logprob_count IS NOT NULL) USING (run, trajectory_id, sequence)
    WHERE logprobs IS NOT NULL OR NOT list_contains(logprob_turns, turn)
), compared AS (
    SELECT
        run, suspect.step, trajectory_id, sequence, turn, start, stop, given,
        logprobs[start - reply_start + 1 : stop - reply_start] AS generated,
        list_position([coalesce(given[i], 0) IS DISTINCT FROM generated[i] FOR i IN range(1, len(generated) + 1)], true) AS place
    FROM suspect JOIN stored.turns USING (run, trajectory_id, turn)
    WHERE logprobs IS NOT NULL
), settled AS (
    SELECT run, trajectory_id, sequence, start, stop FROM compared WHERE place IS NULL
    UNION ALL
    SELECT run, trajectory_id, sequence, start, stop
    FROM audit.replies
    JOIN (SELECT run, trajectory_id, sequence, logprob_turns FROM stored.sequences) USING (run, trajectory_id, sequence)
    SEMI JOIN suspect USING (run, trajectory_id, sequence)
    WHERE list_contains(logprob_turns, turn)
)
SELECT DISTINCT ON (run, trajectory_id, sequence)
    run, step, trajectory_id, sequence, turn, start + place - 1 AS token,
    format('Token {} goes to the trainer with the logprob {:.4g}, and was generated with {:.4g}',
        token, coalesce(given[place], 0), generated[place]) AS detail
FROM compared
-- Another turn with the same prompt may have written the same tokens, with logprobs of its own.
ANTI JOIN settled
    ON (compared.run, compared.trajectory_id, compared.sequence) = (settled.run, settled.trajectory_id, settled.sequence)
    AND settled.start <= compared.start AND compared.stop <= settled.stop
ORDER BY run, trajectory_id, sequence, token, turn
