SELECT DISTINCT step FROM live.trajectories WHERE run = $run
