SELECT
    run, 'warning' AS severity, 'recorder_loss' AS kind, reason AS signature, format('{} x {}', sum(count), reason) AS detail,
    'Training was not affected, but the record is incomplete. Check that the run''s disk is writable and has room.' AS advice
FROM stored.losses
GROUP BY run, reason
