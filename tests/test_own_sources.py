"""A user's subclass of Source, whose values mean what they mean in an iterable of dicts."""

from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import build, encoded, picture, rejects, stored

from shardwriter.loaders import Dataset
from shardwriter.sources import Content, Record, Source, open_source
from shardwriter.sources.user_records import checked_records

PIXELS = np.asarray(picture(0, (48, 32)))


class Listed(Source):
    def __init__(self, contents, labels=None):
        super().__init__("own")
        self.inputs = list(zip(contents, [None] * len(contents) if labels is None else labels))

    def records(self):
        return [Record.holding(str(n), "", content, label=label) for n, (content, label) in enumerate(self.inputs)]


class Streamed(Listed):
    def records(self):
        yield from super().records()


@pytest.mark.parametrize("kind", [Listed, Streamed])
@pytest.mark.parametrize("array", [np.array, torch.tensor])
def test_a_label_of_numpys_or_torchs_is_its_number(out, kind, array):
    manifest = build(kind([Content(PIXELS)] * 5, array([2, 0, 1, -1, -2])), out)
    dataset = Dataset(out, fields=["source", "label"])
    labels = {dataset[at]["source"]: int(dataset[at]["label"]) for at in range(len(dataset))}
    assert labels == {"0": 2, "1": 0, "2": 1, "3": -1}
    assert not manifest.class_names
    assert "the label -2 is neither" in rejects(out)["4"]["detail"]


def test_loose_values_are_stored_as_those_of_a_dict_are(tmp_path, out):
    values = [
        (PIXELS, "a cat"),
        (PIXELS.transpose(2, 0, 1), [None]),
        (torch.tensor(PIXELS).permute(2, 0, 1), np.array(["a", "b"])),
        (PIXELS[..., 0], None),
    ]
    metadata = {"a": np.float32(1), "b": np.int64(2)}
    build(Listed([Content(*pair, {"depth.npy": PIXELS}, metadata) for pair in values]), out)
    dicts = [{"image": image, "captions": captions, "depth": PIXELS, **metadata} for image, captions in values]
    build(dicts, tmp_path / "dicts")
    ours, expected = (
        {path: one["raw"] for path, one in stored(folder).items()} for folder in (out, tmp_path / "dicts")
    )
    assert ours == expected
    assert (len(ours), stored(out)["0"]["captions"]) == (4, ["a cat"])


@pytest.mark.parametrize(
    ("content", "told"),
    [
        (None, "its load gave a NoneType"),
        (Content(None), "its image is None"),
        (Content(Path("a.jpg")), "give the file's bytes"),
        (Content(PIXELS / 255), "pass uint8"),
        (Content(PIXELS, [7]), "the caption 7 is not text"),
        (Content(PIXELS, metadata={"a": object()}), "JSON cannot hold"),
        (Content(PIXELS, metadata=[1]), "its metadata must be a dict"),
        (Content(PIXELS, members={"note.txt": "text"}), "note.txt is a str"),
        (Content(PIXELS, members={"mask.png": PIXELS}), "would be stored as .npy"),
    ],
)
def test_a_bad_content_is_a_reject_under_its_path(out, content, told):
    assert build(Listed([Content(PIXELS), content, Content(PIXELS)]), out).samples == 2
    assert told in rejects(out)["1"]["detail"]


def test_the_member_mask_png_is_fitted_with_the_image(out):
    mask = picture(1, (48, 32)).convert("L")
    build(Listed([Content(PIXELS, members={"mask.png": one}) for one in (mask, encoded(mask, "PNG"))]), out, size=16)
    first, second = stored(out).values()
    assert first["mask"].shape == (16, 16)
    assert np.array_equal(first["mask"], second["mask"])


def test_the_records_of_a_built_in_source_are_not_checked_again(photos):
    source = open_source(photos)
    assert checked_records(source)[0].load.func == source.records()[0].load.func
