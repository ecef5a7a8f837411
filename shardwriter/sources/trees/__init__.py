"""Things that hold named files: a folder, a zip or a tar. `sources.files` makes samples of any of them."""
