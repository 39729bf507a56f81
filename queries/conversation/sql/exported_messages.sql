CREATE TABLE IF NOT EXISTS stored.messages (
    run TEXT, trajectory_id TEXT, context BIGINT, turn BIGINT, role TEXT, text TEXT, position BIGINT, generated BOOLEAN,
    opening TEXT, closing TEXT
);
