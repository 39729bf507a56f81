SELECT reason, sum(count) AS count FROM losses WHERE run = $run GROUP BY reason ORDER BY count DESC
