-- People type "yes" as readily as "true".
WITH answers AS (
    SELECT
        run, trajectory_id, name, source,
        CASE lower(value ->> '$') WHEN 'yes' THEN 'true' WHEN 'no' THEN 'false' ELSE lower(value ->> '$') END AS answer
    FROM labels
), pairs AS (
    SELECT trajectory_id, name, theirs.source, theirs.answer AS given, ours.answer AS expected
    FROM answers AS theirs JOIN answers AS ours USING (run, trajectory_id, name)
    WHERE starts_with(ours.source, 'user:') AND NOT starts_with(theirs.source, 'user:')
), chance AS (
    SELECT name, source, sum(given_times * expected_times) AS matches
    FROM (SELECT name, source, given AS answer, count(*) AS given_times FROM pairs GROUP BY ALL)
    JOIN (SELECT name, source, expected AS answer, count(*) AS expected_times FROM pairs GROUP BY ALL) USING (name, source, answer)
    GROUP BY ALL
)
SELECT
    name, source, compared, agreed,
    (agreed * compared - coalesce(matches, 0)) / nullif(compared * compared - coalesce(matches, 0), 0) AS kappa, disagreeing
FROM (
    SELECT
        name, source, count(*) AS compared, count(*) FILTER (given = expected) AS agreed,
        coalesce(min(trajectory_id, 5) FILTER (given <> expected), []) AS disagreeing
    FROM pairs GROUP BY name, source
)
LEFT JOIN chance USING (name, source)
ORDER BY name, source
