"""Transforms for `Loader(transforms=[...])`. A new one is a file here and a line in loaders/__init__.py."""
