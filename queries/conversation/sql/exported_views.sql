#include conversation/exported_messages

CREATE OR REPLACE MACRO stored.reply_text(of_run, of_step, of_rollout, of_turn, output_ids) AS (
    SELECT any_value(reply.text || reply.closing)
    FROM (SELECT run AS r, trajectory_id AS id, turn AS t, text, closing FROM stored.messages WHERE generated) AS reply
    WHERE reply.r = of_run AND reply.id = of_rollout AND reply.t = of_turn
);

CREATE VIEW messages AS
SELECT run, trajectory_id, step, context, turn, role, text, position, generated, superseded, opening, closing
FROM stored.messages JOIN (SELECT run, trajectory_id, step, superseded FROM stored.trajectories) USING (run, trajectory_id);
