CREATE OR REPLACE MACRO stored.reply_text(run, step, trajectory_id, turn, output_ids) AS
rollscope_reply($store, run, step, trajectory_id, output_ids);

CREATE VIEW messages AS
SELECT run, trajectory_id, step, context, turn, role, text, position, generated, superseded, opening, closing
FROM (
    SELECT run, trajectory_id, step, superseded, unnest(rollscope_messages($store, run, step, trajectory_id), recursive := true)
    FROM stored.trajectories
);
