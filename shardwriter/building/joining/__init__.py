"""Joins a user's table to a dataset, for `add --table`. `remove` reads and matches its list in the same way.

    read.py         Gives the rows of a table of any kind and size, a batch at a time.
    json_rows.py    Finds the rows in JSON, whichever way they are laid out.
    ids.py          Says which samples an id stands for.
    fields.py       Says which field each of the table's columns becomes, and with which type.
    spill.py        Keeps the matched rows on disk, and gives them back in the order of the shards.
    join.py         The outline: one pass over the table, and then one over the shards that it touches.

Memory holds a hash of each sample's id, and nothing for the table's rows. No file is written until the whole table has
been read, so a table that is refused changes nothing.
"""
