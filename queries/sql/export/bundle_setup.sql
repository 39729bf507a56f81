CREATE SCHEMA stored;
CREATE SCHEMA bundle;
CREATE TABLE bundle.files (run TEXT, path TEXT, content BLOB);
