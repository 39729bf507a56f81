-- The store defines some views only for a query that names them, as this line does: findings, labels, messages.
SELECT table_name AS view, list({name: column_name, type: data_type} ORDER BY column_index) AS columns
FROM duckdb_columns()
WHERE schema_name = 'main' AND NOT internal AND database_name = current_database()
GROUP BY view
ORDER BY view
