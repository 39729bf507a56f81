SELECT DISTINCT step FROM stored.trajectories WHERE sample_index IS NOT DISTINCT FROM $sample_index AND validate = $validate
