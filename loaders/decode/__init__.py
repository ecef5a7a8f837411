"""Turns the bytes of samples into a batch of tensors.

`schema` settles which fields a batch has. `assemble` decodes them with `columns` into a `batch`, and runs on that
each `transform` that the user gave.
"""
