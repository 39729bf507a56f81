-- Metadata names the pieces of its large arrays and images by their digests.
SELECT DISTINCT unnest(regexp_extract_all(concat(*COLUMNS('^(metadata|extras)$')), '"([0-9a-f]{32})"', 1)) AS digest
FROM query_table($table)
WHERE run = $run AND contains(concat(*COLUMNS('^(metadata|extras)$')), '"blobs"')
