SELECT trajectory_id, name, value, source, note FROM labels WHERE trajectory_id = $id ORDER BY name, source
