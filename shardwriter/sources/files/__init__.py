"""Image files in a folder, a zip or a plain tar, with the captions, labels and masks that lie around them.

`source` lists such a tree of files in steps, and each step has a module:

1. `sorting` tells images, sidecars and tables apart by their names.
2. `../tables` matches the rows of tables to the images.
3. `choose` leaves out masks and other splits. It asks `folders` what the folders mean.
4. `sidecars` pairs each image with the text and JSON files beside it, and `companions` with those in other folders.
   `references` does the same for the numbered files of --reference.
5. `labels` finds the labels that no table gives.

`checks` then asks of all the sources of a build together whether each table was of use.
"""

from shardwriter.sources.files.source import FilesSource

__all__ = ["FilesSource"]
