SELECT
    run, step, trajectory_id, sequence,
    format('The sample has {} image{} and {} placeholder{}', images, IF(images = 1, '', 's'), places, IF(places = 1, '', 's')) AS detail
FROM (
    SELECT *, try_cast(metadata ->> '$.images.count' AS BIGINT) AS images, try_cast(metadata ->> '$.images.placeholders' AS BIGINT) AS places
    FROM stored.sequences
)
WHERE places < images
