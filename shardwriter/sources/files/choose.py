"""Chooses which images of a tree become records. The others are masks, lie in another split, or have no repeats.

Every image that is left out is counted under a note that says why.
"""

from array import array
from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np

from shardwriter.options import SourceOptions, flag_of
from shardwriter.sources.files import folders
from shardwriter.sources.files.companions import ONETRAINER_SUFFIXES, PLURALS
from shardwriter.sources.files.sidecars import name_codes
from shardwriter.sources.files.sorting import SortedFiles
from shardwriter.sources.tables.join import Joined
from shardwriter.sources.trees.file_count import FileCount
from shardwriter.sources.trees.tree import Tree, stem_of

_LEFT_OUT_OF_IMAGENET = "n06596364_9591.JPEG"  # latent-diffusion leaves this one out, too.


class Choice(NamedTuple):
    taken: np.ndarray  # positions among the images
    split: str | None
    parts: folders.Parts  # of each folder in the split
    folders: dict[str, folders.Folder]  # the repeats and caption of each folder in the split


class Chooser:
    def __init__(
        self,
        tree: Tree,
        files: SortedFiles,
        joined: Joined,
        options: SourceOptions,
        count: FileCount,
        notes: Counter[str],
    ) -> None:
        self._tree, self._files, self._joined = tree, files, joined
        self._options, self._count, self._notes = options, count, notes

    def choose(self, name: str, own_name: str) -> Choice:
        """`name` is the source's in the dataset. `own_name` is its folder's, which may give kohya's repeats."""
        tree, images = self._tree, self._files.images
        candidates = np.flatnonzero(~self._set_aside_companions())
        files = images[candidates]
        all_parts = self._parts_of({path.rpartition("/")[0] for path in tree.paths(files)})
        parts, split = folders.in_split(all_parts, self._options.split, name)
        if self._options.source_type == "kohya":
            meanings = folders.kohya_folders(parts, own_name)
        else:
            meanings = dict.fromkeys(parts, folders.Folder())

        taken = array("i")
        in_split = np.zeros(len(images), bool)
        left_out: dict[str, array[int]] = defaultdict(lambda: array("q"))
        for at, file, path in zip(candidates.data, files.data, tree.paths(files)):
            folder, _, file_name = path.rpartition("/")
            if folder not in meanings:
                left_out[f"images outside the split {split}"].append(file)
                continue
            in_split[at] = True
            if file_name == _LEFT_OUT_OF_IMAGENET:
                left_out[f"images left out: {file_name}"].append(file)
            elif meanings[folder].repeats == 0:
                left_out["images left out by 0 repeats"].append(file)
            else:
                taken.append(at)

        for note, skipped in left_out.items():
            self._count.skip(skipped, note)
        self._count.images(images[taken])
        self._joined.settle(in_split, split, self._count)
        return Choice(np.frombuffer(taken, np.int32), split, parts, meanings)

    def _parts_of(self, folder_paths: set[str]) -> folders.Parts:
        """Each of several tars is a folder, but the numbers of shards mean nothing unless an option says so."""
        options, tars = self._options, self._tree.archive_folders
        parts = folders.parts_of(folder_paths)
        if options.labels in ("folders", "subfolders") or options.source_type == "kohya" or options.split in tars:
            return parts
        unnumbered = folders.without_shard_numbers(parts, tars)
        if unnumbered is None:
            return parts
        if options.labels == "auto":
            self._notes["numbered tars taken for shards, which --labels folders would make classes"] = len(tars)
        return unnumbered

    def _set_aside_companions(self) -> np.ndarray:
        """For each image, whether it is the mask or conditioning image of another, even if no option asks for it."""
        tree, images, count = self._tree, self._files.images, self._count
        aside = np.zeros(len(images), bool)
        aside[self._joined.companions()] = True
        count.companions(images[aside])
        for column, named in self._joined.named_by_other_columns().items():
            aside[named] = True
            count.skip(images[named], f"images skipped that --mask or --conditioning {column} would store")

        suspects = self._files.named_like_companions
        if not suspects:
            return aside
        for option, suffix in ONETRAINER_SUFFIXES.items():
            named = [file for file in suspects if stem_of(tree.path(file)).endswith(suffix)]
            skipped = np.isin(images, named) & ~aside
            count.skip(images[skipped], f"{PLURALS[option]} skipped that {flag_of(option)} '*{suffix}' would store")
            aside |= skipped

        # face_mask.jpg may well be a photo, so it stays one, and only gets a note if there is a face.jpg.
        maybe_masks = images[np.isin(images, suspects) & ~aside]
        if len(maybe_masks):
            owners = name_codes(tree, maybe_masks, lambda path: stem_of(path).removesuffix("_mask"))
            note = "images named like another's mask, which --mask '*_mask' would pair with it"
            self._notes[note] += int(np.isin(owners, name_codes(tree, images, stem_of)).sum())
        return aside
