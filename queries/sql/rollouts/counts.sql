SELECT step, count(*) AS count FROM (#include rollouts/matching) GROUP BY step
