-- Times are stored as UTC without a zone, so this makes `now() - started_at` an age wherever the reader is.
SET GLOBAL TimeZone = 'UTC';

CREATE SCHEMA live;
CREATE SCHEMA stored;

CREATE TABLE stored.writers (
    run TEXT, writer TEXT, host TEXT, pid BIGINT, state TEXT, started_at TIMESTAMP, heard_at TIMESTAMP,
    clock_error_seconds DOUBLE, config TEXT
);
CREATE TABLE stored.losses (run TEXT, writer TEXT, reason TEXT, count BIGINT);
