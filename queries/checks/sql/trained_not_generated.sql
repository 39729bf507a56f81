WITH suspect AS MATERIALIZED (
    FROM audit.trained
    ANTI JOIN audit.replies AS reply
        ON (trained.run, trained.trajectory_id, trained.sequence) = (reply.run, reply.trajectory_id, reply.sequence)
        AND reply.start <= trained.start AND trained.stop <= reply.stop
), reply AS MATERIALIZED (
    FROM audit.replies SEMI JOIN suspect USING (run, trajectory_id, sequence)
), candidate AS (
    -- Foreign text can begin only where a run of mask 1 does, or where a reply stops inside one.
    SELECT run, step, trajectory_id, sequence, start AS token FROM suspect
    UNION
    SELECT run, suspect.step, trajectory_id, sequence, reply.stop FROM suspect JOIN reply USING (run, trajectory_id, sequence)
    WHERE reply.stop > suspect.start AND reply.stop < suspect.stop
), fault AS (
    SELECT run, step, trajectory_id, sequence, min(token) AS token, count(*) AS places
    FROM candidate
    ANTI JOIN reply
        ON (candidate.run, candidate.trajectory_id, candidate.sequence) = (reply.run, reply.trajectory_id, reply.sequence)
        AND reply.start <= token AND token < reply.stop
    GROUP BY ALL
), located AS (
    SELECT
        run, fault.step, trajectory_id, sequence, token, places,
        coalesce(arg_max(turn, (stop, turn)) FILTER (stop <= token), min(turn), 0) AS turn,
        count(turn) = 0 OR bool_or(stop = token AND stop < start + output_tokens) AS is_rewritten
    FROM fault LEFT JOIN reply USING (run, trajectory_id, sequence)
    GROUP BY ALL
)
SELECT
    run, step, trajectory_id, sequence, turn, token,
    IF(is_rewritten, 'The sequence differs from what the server saw and wrote', 'Mask 1 is outside the replies') AS signature,
    format('Token {} has mask 1, and the model did not generate it in this context. {}. Places like it: {}',
        token, signature, places) AS detail,
    IF(is_rewritten,
        'Build the sequence from the ids that the server returned. If the loop rewrites its history, start a new sequence there.',
        NULL) AS advice
FROM located
