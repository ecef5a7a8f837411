"""The functions that `shardwriter` exports, one for each command. The command line calls the same ones.

They take paths and plain values, check them, and hand over to `building` or `commands`. Each imports that code only
when it is called, so that `shardwriter --help` can read their docstrings and still be quick.
"""
