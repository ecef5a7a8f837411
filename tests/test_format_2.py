"""A dataset of format 2, and a loader's state on it, as the release that brought that format wrote them.

Never write `data/format-2` or its state again with later code. Its six plain pictures went through these versions:

1. built, with one reject (cleaned)
2. the encoders `mean` and `length` added (cleaned)
3. a table joined, with scores for three samples and a new caption for one
4. `5.png` removed
5. the caption of `2.png` edited
"""

import json
import math
import shutil
from pathlib import Path

import pytest
from helpers import Counting, is_whole

import shardwriter
from shardwriter.errors import DatasetError
from shardwriter.loaders import Dataset, Loader

PINNED = Path(__file__).with_name("data") / "format-2"


def test_its_newest_version_opens_whole():
    assert is_whole(PINNED)
    fields = ["source", "image", "caption", "mean", "length", "score"]
    samples = sorted(Dataset(PINNED, fields=fields), key=lambda sample: sample["source"])
    colours = [[40 * n, 100, 200] for n in range(5)]
    assert [sample["image"][:, 0, 0].tolist() for sample in samples] == colours
    assert [sample["mean"].tolist() for sample in samples] == colours
    captions = ["the bluest of all", "colour 1", "edited", "colour 3", "colour 4"]
    assert [sample["caption"] for sample in samples] == captions
    assert [sample["length"].item() for sample in samples] == list(map(len, captions))
    scores = [float(sample["score"]) for sample in samples]
    assert [None if math.isnan(score) else score for score in scores] == [0.5, 1.5, None, None, 4.5]


def test_its_older_versions_open_without_the_removed_sample():
    batches = list(Loader(PINNED, 6, fields=["source", "caption"], version=3))
    delivered = dict(zip(batches[0]["source"], batches[0]["caption"]))
    assert (len(batches), int(batches[0]["padding"].sum())) == (1, 1)
    assert (delivered["2.png"], "5.png" in delivered) == ("colour 2", False)
    with pytest.raises(DatasetError, match="was deleted by"):
        Loader(PINNED, 2, version=2)


def test_a_state_that_was_saved_on_version_4_resumes():
    saved = json.loads(PINNED.with_name("format-2-state.json").read_text())
    loader = Loader(PINNED, 2, fields=["source"], seed=7)
    loader.load_state_dict(saved["state"])
    assert [batch["source"] for batch in loader] == saved["rest"]


def test_it_can_still_be_changed(out):
    shutil.copytree(PINNED, out)
    shardwriter.add(out, encoders=[Counting("again")], quiet=True)
    assert shardwriter.remove(out, ["0.png"], on="source", quiet=True).manifest.dataset_version == 7
    assert shardwriter.clean(out, keep=9).with_removed == [3, 4, 5, 6]
    assert sorted(sample["again"][0].item() for sample in Dataset(out, fields=["again"])) == [40, 80, 120, 160]
    assert is_whole(out)
