"""From inputs to committed shards. This is where the time goes."""
