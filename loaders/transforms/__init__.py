"""Transforms for `Loader(transforms=[...])`. `decode/transform.py` says what one is, with an example.

A new built-in transform is a `Transform` in this folder and a line in loaders/__init__.py.
"""
