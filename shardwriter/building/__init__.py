"""The build, from sources to a published dataset. `build.py` is the outline, and each folder is one stage of it.

    settings/   What the command asks for: its flags on top of the dataset's stored settings.    Request
    inputs/     Which sources those are, and which of their records are taken, in which order.   Listing
    stored/     What the destination holds already, as its ledgers tell.                         StoredSamples
    planning/   The listing set against what is stored, and what is refused on those grounds.    BuildPlan
    pipeline/   Reading, fitting, encoding and writing. This is where the time goes.             Committed
    engines/    Where the pipeline runs: in this process, or on Ray.
    publish.py  The last checks, the shard table and the manifest.                               Manifest

`adding/` gives a finished dataset more fields with the same pipeline and engines, and keeps those true in an update.
`joining/` gives it the columns of a table, and `removing/` takes samples out of it for good.

Each stage returns the value on the right, and no later stage changes it. A `Context` carries those of the first three.

An input takes three forms on its way. A source lists a `Record`. The listing makes that a `Job`, which has a key and a
label. The pipeline turns the job into a `Draft` of a sample, or into a `Reject`. A sample that the destination already
holds is a `StoredSample`: it is copied as it is, or lends its encoded fields to a job with the same image.

Two words are kept apart. The *recipe* says how samples are made, as a fingerprint of each step's settings. The *layout*
says what every sample consists of, such as its members, and how many inputs go to a shard.
"""
