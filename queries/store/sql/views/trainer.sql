CREATE VIEW metrics AS
SELECT run, job, step, name, value, recorded_at, superseded
FROM stored.metrics;

CREATE VIEW phases AS
SELECT
    run, job, step, name, status, started_at, ended_at, error, traceback, metadata::JSON AS metadata,
    trajectory_id AS trace_id, span_id, parent_span_id, writer, superseded
FROM stored.phases;
