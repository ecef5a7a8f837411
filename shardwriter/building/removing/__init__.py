"""Takes samples out of a dataset for good.

    choose.py          Which samples a list or a filter names.
    former_images.py   What they looked like in older versions, under other keys.
    rewrite.py         Our own shards, written again without them.
    remove.py          The outline: choose, record, rewrite or hide, refresh the columns, and commit.

`format/removals.py` has the record, and `inputs/removed.py` is how a later build keeps to it.
"""
