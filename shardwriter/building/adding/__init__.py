"""Adds fields to a dataset as columns, and keeps every column true to its samples. No image is copied.

    add.py          The outline of `add`, which ends in a commit.
    refresh.py      What every change runs before it commits: it brings the columns in line with the new shards.
    with_build.py   How an update or an append treats the columns of its dataset.

    asked.py        The encoders that `add` is asked for, and what it refuses of them.
    drop.py         Takes fields away.
    encoders.py     What a dataset remembers of an encoder whose outputs are in columns.
    models.py       Finds the model of such an encoder again.

    carry.py        Takes a table's values along into rewritten shards.
    plan.py         Which parts an encoder lacks, and whether its model is needed for them.
    pipeline.py     Makes those parts: the build's stages, between `source.py` and `sink.py`.
    result.py       What `add` returns and prints.

An encoder's row is a function of one *input*, which is the sample's stored image or its captions. Each row records
the checksum of that. So a row *lends* its value to any sample with the same input, wherever that sample now lies and
whatever it is called, and a model runs only for the inputs that no row has.
"""
