"""Finds the files that go with each image by name, without an object per file."""

from array import array

import numpy as np

from shardwriter.format.sample import string_code


class ByName:
    """File numbers by a name, such as the path without its extension."""

    def __init__(self) -> None:
        self._codes, self._files = array("Q"), array("q")

    def __len__(self) -> int:
        return len(self._files)

    def add(self, name: str, file: int) -> None:
        self._codes.append(string_code(name))
        self._files.append(file)

    def find(self, codes: np.ndarray) -> np.ndarray:
        """The file for each name's `string_code`, or -1."""
        if not self._files:
            return np.full(len(codes), -1, np.int32)
        own = np.frombuffer(self._codes, np.uint64)
        order = np.argsort(own, kind="stable")
        at = order[np.minimum(own.searchsorted(codes, sorter=order), len(own) - 1)]
        return np.where(own[at] == codes, np.frombuffer(self._files, np.int64)[at], -1).astype(np.int32)


def stem_of(path: str) -> str:
    stem, dot, extension = path.rpartition(".")
    return stem if dot and "/" not in extension else path
