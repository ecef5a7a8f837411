"""Decides which samples each rank gets at each step.

1. `selection` and `mix` reduce the datasets to a count of samples for each shard and `bucket`.
2. `order` shuffles those counts into the epoch's batches, with the randomness of `loaders/rng.py`.
3. `assign_ranks` shares the batches out, so that every rank takes the same number of steps.
4. `epoch_plan` puts the two together, and gives one rank's steps in chunks that are read together.

With `align_ranks=True`, the package `aligned` takes the place of steps 2 to 4. `batching` chooses between the two.
`passes` and `state` keep track of how far training has come, within a process and in a checkpoint.

Steps 2 to 4 are arithmetic on the counts, so every rank works out the same plan alone. A change to their results
must raise `state.VERSION`.
"""
