"""Captions, labels and metadata that come in one file for many images."""
