"""A build from a Python iterable of dicts."""

import datetime

import numpy as np
import pytest
import torch
from helpers import Counting, build, distance, encoded, picture, rejects, stored, write
from PIL import Image

from shardwriter.errors import BuildError, OptionError
from shardwriter.loaders import Dataset, Loader
from shardwriter.options import BuildOptions
from shardwriter.sources.kinds.iterable import IterableSource


def test_every_form_of_image_gives_the_same_pixels(tmp_path, out):
    image = picture(0)
    path = write(tmp_path, {"a.png": image}) / "a.png"
    forms = {
        "bytes": encoded(image, "PNG"),
        "path": path,
        "text path": str(path),
        "pillow": Image.open(path),
        "array": np.asarray(image),
        "tensor": torch.from_numpy(np.array(image)).permute(2, 0, 1),
    }
    build(({"id": name, "image": form} for name, form in forms.items()), out)
    assert stored(out).keys() == forms.keys()
    assert all(distance(sample["image"], image) == 0 for sample in stored(out).values())


def test_a_generator_may_reuse_its_buffers(out):
    def frames():
        frame, depth = np.zeros((8, 8, 3), np.uint8), np.zeros(2)
        for n in range(50):
            frame[:], depth[:] = n, n
            yield {"image": frame, "depth": depth}

    build(frames(), out, shard_samples=20)
    assert {(int(name), s["image"].max(), s["depth"][0]) for name, s in stored(out).items()} == {
        (n, n, n) for n in range(50)
    }


def test_captions_labels_arrays_and_metadata_come_back(out):
    items = [
        {"id": "a", "caption": "one", "label": "cat", "score": 5, "seen": datetime.date(2020, 1, 2), "tags": ["x"]},
        {
            "id": "b",
            "captions": ["two", "three"],
            "label": "dog",
            "score": np.float32(0.5),
            "metadata": {"nsfw": False},
        },
        {"id": "c", "caption": float("nan"), "score": "unknown"},
    ]
    build([item | {"image": picture(0), "depth": np.full((2, 3), n, "f4")} for n, item in enumerate(items)], out)
    fields = ["source", "caption", "captions", "label", "label_name", "depth", "score", "metadata"]
    a, b, c = sorted(Dataset(out, fields=fields), key=lambda sample: sample["source"])
    assert (a["caption"], b["caption"], b["captions"], c["caption"]) == ("one", "two", ["two", "three"], "")
    assert [(int(s["label"]), s["label_name"]) for s in (a, b, c)] == [(0, "cat"), (1, "dog"), (-1, "")]
    assert [s["score"] for s in (a, b, c)] == [5, 0.5, "unknown"]
    assert (a["metadata"]["seen"], a["metadata"]["tags"], b["metadata"]["nsfw"]) == ("2020-01-02", ["x"], False)
    assert torch.equal(b["depth"], torch.ones(2, 3))
    assert next(iter(Loader(out, 3)))["depth"].shape == (3, 2, 3)


def test_metadata_that_the_probe_never_saw_is_kept_without_changing_the_json_types(out):
    build(({"image": picture(0, (8, 8)), "n": n} | ({"late": n} if n > 90 else {}) for n in range(100)), out)
    assert len({str({key: type(value) for key, value in s["metadata"].items()}) for s in stored(out).values()}) == 1
    assert {s["metadata"].get("late") for s in Dataset(out, fields=["metadata"])} == {None, *range(91, 100)}


def test_arrays_of_different_shapes_come_as_a_list(out):
    build([{"image": picture(0), "boxes": np.ones((n, 4))} for n in (1, 2)], out)
    assert sorted(len(boxes) for boxes in next(iter(Loader(out, 2)))["boxes"]) == [1, 2]


def test_bad_records_are_rejected_and_the_rest_is_built(out):
    good = {"image": picture(0), "depth": np.zeros(1)}
    bad = {
        "floats": good | {"image": np.zeros((8, 8, 3))},
        "no image": {"picture": picture(0)},
        "gone": good | {"image": "/no/such/file.jpg"},
        "label": good | {"label": 1.5},
        "caption": good | {"caption": 7},
        "objects": good | {"depth": np.array([object()])},
        "no depth": {"image": picture(0)},
        "ok0": good,
    }
    manifest = build([good | {"id": f"ok{n}"} for n in range(9)] + [v | {"id": k} for k, v in bad.items()], out)
    assert manifest.samples == 9
    assert rejects(out).keys() == bad.keys()
    assert [rejects(out)[name]["reason"] for name in ("no depth", "ok0")] == ["no depth", "duplicate id"]


def test_an_array_cannot_take_a_fields_name(out):
    with pytest.raises(OptionError, match="clashes"):
        build([{"image": picture(0), "source": np.zeros(2)}], out)


def test_an_empty_iterable_is_an_error(out):
    with pytest.raises(BuildError, match="no images"):
        build(iter([]), out)


def test_limit_ends_an_endless_generator(out):
    assert build(({"image": picture(0)} for _ in iter(int, 1)), out, limit=7).samples == 7


def test_few_inputs_with_large_arrays_are_held_at_once(out):
    class Watching(Counting):
        def encode(self, prepared):
            ahead.append(len(given) - self.seen)
            return super().encode(prepared)

    def items():
        for n in range(250):
            given.append(n)
            yield {"image": np.zeros((8, 8, 3), np.uint8), "features": np.zeros(600_000, np.uint8)}

    given, ahead = [], []
    build(items(), out, encoders=[Watching()], workers=2)
    assert max(ahead[30:]) < 30  # once those that settle the layout are through


def test_an_input_weighs_as_much_as_its_arrays_too():
    item = {"image": np.zeros((8, 8, 3), np.uint8), "depth": np.zeros(1 << 20, np.uint8)}
    (record,) = IterableSource("samples", [item], BuildOptions()).records()
    assert record.size > 1 << 20
