SELECT run, 'warning' AS severity, 'recorder_loss' AS kind, format('{} x {}', sum(count), reason) AS detail
FROM stored.losses
GROUP BY run, reason
