"""From jobs to committed shards. This is where the time goes. `stages.py` ties the other files together."""
