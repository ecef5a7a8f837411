"""The build: `run` is the outline, and `pipeline` is where the time goes."""
