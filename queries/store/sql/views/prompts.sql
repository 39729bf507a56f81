-- Each turn's whole prompt, rebuilt from the deltas. It is NULL if a turn that holds a part of it is not on record,
-- and where the ids were pruned or never known. The walk up the tree reads only numbers, so no prompt but the one
-- that is asked for is ever built.
CREATE VIEW prompts AS
SELECT
    run, trajectory_id, turn,
    CASE WHEN sum(len(ids)) = any_value(prompt_tokens) THEN flatten(list(ids ORDER BY source)) END AS prompt_ids
FROM (
    SELECT
        run, trajectory_id, wanted.turn, wanted.prompt_tokens, piece.turn AS source,
        list_concat(new_prompt_ids, output_ids)[:piece.tokens] AS ids
    FROM (
        SELECT run, trajectory_id, turn, prompt_tokens, unnest(list_reduce(
            [{turn: t.turn, parent: t.parent, shared: t.shared, pieces: []::STRUCT(turn BIGINT, tokens BIGINT)[]} FOR t IN tree IF t.turn < turn],
            lambda walk, earlier: IF(
                earlier.turn = walk.parent,
                {
                    turn: earlier.turn, parent: earlier.parent, shared: least(walk.shared, earlier.shared),
                    pieces: IF(walk.shared > earlier.shared,
                        list_append(walk.pieces, {turn: earlier.turn, tokens: walk.shared - earlier.shared}), walk.pieces)
                },
                walk
            ),
            {
                turn: turn, parent: turn - turns_back, shared: shared_tokens,
                pieces: [{turn: turn, tokens: coalesce(prompt_tokens, 0) - shared_tokens}]
            }
        ).pieces) AS piece
        FROM stored.turns
        JOIN (
            SELECT
                run, trajectory_id,
                list({turn: turn, parent: turn - turns_back, shared: shared_tokens} ORDER BY turn DESC) AS tree
            FROM stored.turns
            GROUP BY run, trajectory_id
        ) USING (run, trajectory_id)
    ) AS wanted
    JOIN stored.turns AS holder USING (run, trajectory_id)
    WHERE holder.turn = piece.turn
)
GROUP BY run, trajectory_id, turn;
