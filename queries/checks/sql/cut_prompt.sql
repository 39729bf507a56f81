SELECT
    run, step, trajectory_id, turn,
    format('verl cut the start off this prompt, where the system prompt and the tools stand, to leave {} tokens', prompt_tokens)
        AS detail
FROM stored.turns
WHERE prompt_cut
