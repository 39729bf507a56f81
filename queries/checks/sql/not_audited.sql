SELECT
    run, step, trajectory_id, sequence,
    CASE
        WHEN len(matched) = 0 THEN 'no recorded turn is behind it'
        ELSE 'some turns of its rollout are not on record'
    END AS signature,
    format('The {} tokens with mask 1 were not checked, because {}', trained_tokens, signature) AS detail
FROM (SELECT run, trajectory_id, sequence, matched FROM stored.sequences)
JOIN segments USING (run, trajectory_id, sequence)
ANTI JOIN audit.sequences USING (run, trajectory_id, sequence)
WHERE trained_tokens > 0
