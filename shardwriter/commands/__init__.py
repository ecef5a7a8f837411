"""The insides of the commands that work on a finished dataset: `verify`, `index`, `export` and `preview`.

Each has a file or a folder of its name. `samples.py` reads whole samples for the last two. The public functions, with
their keywords and docstrings, are in `shardwriter/api/commands.py`.
"""
