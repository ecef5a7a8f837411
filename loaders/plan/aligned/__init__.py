"""The plan for `align_ranks=True`, in which all ranks get the same bucket in a step, as far as the counts allow.

The plain plan shuffles the batches of all buckets into one row and gives each rank a share of it. This one gives each
rank an equal share of *each bucket's* batches, and all ranks then go through their shares in the same order of buckets.

1. `order` says which samples each batch of a bucket has. It does not depend on the world size.
2. `step_counts` says how many steps each bucket becomes, so that every rank takes the same number.
3. `assignment` makes those steps, and shares them out in lanes. `runs` holds a billion steps in a few numbers.
4. `schedule` says from which lane each step comes.
5. `epoch_plan` puts these together, and gives one rank's steps in chunks that are read together.
"""
