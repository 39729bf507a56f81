SELECT
    metadata ->> '$.imported.key' AS key, metadata ->> '$.imported.file' AS file, trajectory_id, validate, group_id
FROM stored.trajectories
WHERE run = $run AND step IS NOT DISTINCT FROM $step AND (metadata ->> '$.imported.key') IS NOT NULL
