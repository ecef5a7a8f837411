"""Runs a pass in this process.

`prefetch` makes batches ahead of the trainer on threads, which may hand the decoding on to `processes`. `device`
moves the batches to a GPU. `ranks` finds out which of the job's processes this one is.
"""
