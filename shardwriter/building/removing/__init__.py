"""Takes samples out of a dataset for good.

    choose.py          Which samples a list or a filter names.
    history.py         What the older versions hold of them, also under other keys.
    record.py          What the file of removals gets.
    rewrite.py         Our own shards, written again without them.
    remove.py          The outline: choose, record, rewrite or hide, refresh the columns, and commit.

`format/removals.py` has the record, and `inputs/removed.py` is how a later build keeps to it.
"""
