"""Captions, labels and metadata that come in one file for many images.

1. `find.py` says which tables belong to a source.
2. `read.py` tells a table's kind by its content. `delimited.py`, `json_tables.py` and `labels.py` find its rows, and
   `entries.py` turns each row into an `Entry`: a file's name, with its captions, label and metadata.
3. `match.py` finds the images that each name stands for, and `join.py` gives every image what its entries say.
"""
