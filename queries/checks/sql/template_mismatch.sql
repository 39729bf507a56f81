SELECT
    run, step, trajectory_id, turn, token,
    format('After the reply the prompt has {}, where the chat template writes {}', to_json(found), to_json(expected)) AS detail,
    left(found, 160) AS signature
FROM stored.template_mismatches
