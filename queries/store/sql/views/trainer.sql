CREATE VIEW metrics AS
SELECT run, job, step, name, value, recorded_at, superseded
FROM (SELECT *, 1 AS job, false AS superseded FROM stored.metrics);

CREATE VIEW phases AS
SELECT
    run, job, step, name, status, started_at, ended_at, error, traceback, metadata::JSON AS metadata,
    trajectory_id AS trace_id, span_id, parent_span_id, writer, superseded
FROM (SELECT *, 1 AS job, false AS superseded FROM stored.phases);
