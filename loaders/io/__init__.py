"""Reads the index rows and the bytes of planned samples, from a local disk or a remote store."""
