SELECT count(*) AS count FROM (#include rollouts_matching)
