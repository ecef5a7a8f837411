"""The stored dataset, as docs/format.md describes it. Nothing here knows how one is built or loaded."""
