SELECT digest, any_value(data) AS data FROM stored.blobs WHERE digest IN (SELECT unnest($digests::TEXT[])) GROUP BY digest
