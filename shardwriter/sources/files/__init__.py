"""Image files in a folder, a zip or a plain tar, with the captions, labels and masks that lie around them.

`source` lists such a tree of files in steps, and each step has a module:

1. `sorting` tells images, sidecars and tables apart by their names.
2. `../tables` matches the rows of tables to the images.
3. `folders` says what the folders mean: splits, classes or kohya's repeats.
4. `sidecars` pairs each image with the text and JSON files beside it, and `companions` with those in other folders.
5. `labels` finds the labels that no table gives.
"""

from shardwriter.sources.files.source import FilesSource

__all__ = ["FilesSource"]
