CREATE SCHEMA stored;
CREATE TABLE stored.files (run TEXT, path TEXT, content BLOB);
