"""Filters, against what plain Python says of the samples that the loader delivers."""

import json
import operator
import random

import numpy as np
import pytest
from helpers import build, jpeg, stored, tarred, write

from shardwriter.cli import main
from shardwriter.errors import OptionError
from shardwriter.format.dataset import StoredDataset
from shardwriter.format.npy import to_npy
from shardwriter.format.where import compile_where
from shardwriter.loaders import Dataset

METADATA = {
    "score": [None, -1, 0, 0.5, 1, 2.5, 7],
    "safe": [None, True, False],
    "lang": [None, "", "en", "de", "é'\""],
    "key": [None, "k0", "k1"],
    "source": [None, "flickr", "web"],
    "width": [None, 1, 32],
    "two words": [None, 0, 3],
}
OWN_NAMES = ("score", "safe", "lang")  # the other keys have the name of something built in, or no Python name
ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


def samples(count):
    chance = random.Random(0)
    for n in range(count):
        drawn = {key: chance.choice(values) for key, values in METADATA.items()}
        metadata = {key: value for key, value in drawn.items() if value is not None}
        yield (
            n,
            jpeg(n, (chance.choice([16, 32, 48]), chance.choice([16, 32]))),
            chance.choice([None, 0, 1, 2]),
            metadata,
        )


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    root = tmp_path_factory.mktemp("ours")
    items = [
        {"id": n, "image": image, "metadata": metadata} | ({} if label is None else {"label": f"n0{label}"})
        for n, image, label, metadata in samples(60)
    ]
    write(root, {"names.txt": "n00\tcrane\nn01\tfox\nn02\tcrane\n"})
    build(items, root / "out", shard_samples=17, class_names=root / "names.txt")
    return root / "out"


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    root, shards = tmp_path_factory.mktemp("theirs"), [{}, {}, {}]
    for n, image, label, metadata in samples(60):
        if n % 3 == 2:  # a shard in which no sample has these
            metadata = {key: value for key, value in metadata.items() if key not in ("score", "lang")}
        shards[n % 3] |= {f"k{n}.jpg": image, f"k{n}.json": json.dumps(metadata)}
        if label is not None:
            shards[n % 3][f"k{n}.cls"] = str(label)
    write(root, {f"{number}.tar": tarred(members) for number, members in enumerate(shards)})
    assert main(["index", str(root)]) == 0
    return root


def delivered(folder):
    """Each sample's values by the names that a filter has for them. A missing one is None."""
    named = "label_name" in StoredDataset.open(folder).manifest.fields
    for sample in Dataset(folder, fields=["image", "label", "metadata", *["label_name"] * named]):
        (height, width), label = sample["image"].shape[1:], int(sample["label"])
        values = {"key": sample["key"], "label": None if label == -1 else label}
        values |= {"width": width, "height": height, "aspect": width / height, "short_side": min(width, height)}
        values |= {f"metadata[{key!r}]": sample["metadata"].get(key) for key in METADATA}
        values |= {key: sample["metadata"].get(key) for key in OWN_NAMES}
        yield values | ({"label_name": sample["label_name"] or None} if named else {})


def chosen(folder, where):
    dataset = StoredDataset.open(folder)
    test = compile_where(where, dataset.manifest)
    indexes = [dataset.index(shard).rows for shard in range(dataset.manifest.shards)]
    return {key.decode() for rows in indexes for key in rows["key"][test(rows)]}


def ordered(sign, left, right):
    return left is not None and right is not None and ORDERS[sign](left, right)


def random_filter(chance, table, depth):
    """Its text, and the same test as a Python function."""
    if depth and chance.random() < 0.7:
        (one, first), (other, second) = (random_filter(chance, table, depth - 1) for _ in range(2))
        return chance.choice(
            [
                (f"not ({one})", lambda row: not first(row)),
                (f"({one}) and ({other})", lambda row: first(row) and second(row)),
                (f"({one}) or ({other})", lambda row: first(row) or second(row)),
            ]
        )
    numeric = [name for name in table[0] if not any(isinstance(row[name], str) for row in table)]
    name, other, sign = chance.choice(list(table[0])), chance.choice(numeric), chance.choice(list(ORDERS))
    value, *several = (chance.choice(table)[name] for _ in range(chance.randint(1, 4)))
    low, high = chance.choice([-2, 0, 0.5, 1]), chance.choice([1, 2, 32])
    forms = [
        (f"{name} == {value!r}", lambda row: row[name] == value),
        (f"{value!r} != {name}", lambda row: row[name] != value),
        (f"{name} in {several!r}", lambda row: row[name] in several),
        (f"{name} not in {tuple(several)!r}", lambda row: row[name] not in several),
        (f"{name} is not None", lambda row: row[name] is not None),
    ]
    if name in OWN_NAMES or name.startswith("metadata"):
        forms.append((name, lambda row: bool(row[name])))
    if name in numeric:
        forms += [
            (f"{name} {sign} {high}", lambda row: ordered(sign, row[name], high)),
            (f"{low} {sign} {name}", lambda row: ordered(sign, low, row[name])),
            (f"{name} {sign} {other}", lambda row: ordered(sign, row[name], row[other])),
            (f"{low} <= {name} < {high}", lambda row: row[name] is not None and low <= row[name] < high),
        ]
    return chance.choice(forms)


@pytest.mark.parametrize("kind", ["ours", "theirs"])
def test_random_filters_agree_with_plain_python(request, kind):
    folder, chance = request.getfixturevalue(kind), random.Random(1)
    table, dataset = list(delivered(folder)), StoredDataset.open(folder)
    indexes = [dataset.index(shard).rows for shard in range(dataset.manifest.shards)]
    assert len(table) == 60
    for _ in range(1500):
        where, holds = random_filter(chance, table, chance.randint(0, 3))
        test = compile_where(where, dataset.manifest)
        keys = {key.decode() for rows in indexes for key in rows["key"][test(rows)]}
        assert keys == {row["key"] for row in table if holds(row)}, where


def test_a_name_means_every_class_that_has_it(ours):
    assert {int(sample["label"]) for sample in Dataset(ours, where="label_name == 'crane'")} == {0, 2}
    assert {int(sample["label"]) for sample in Dataset(ours, where="label_name != 'crane'")} == {-1, 1}


def test_no_label_is_not_a_low_label(ours):
    assert {int(sample["label"]) for sample in Dataset(ours, where="label < 1")} == {0}
    unlabelled = {row["key"] for row in delivered(ours) if row["label"] is None}
    assert unlabelled
    for where in ("label == None", "label == -1", "label_name == None", "label_name == ''"):
        assert chosen(ours, where) == unlabelled


def test_key_is_the_key_that_the_loader_delivers(ours, theirs, out):
    everything = {sample["key"] for sample in Dataset(theirs)}
    assert {sample["key"] for sample in Dataset(theirs, where="key != '1/k1'")} == everything - {"1/k1"}
    key = Dataset(ours)[0]["key"]
    build(ours, out, where=f"key == {key!r}")
    assert [sample["key"] for sample in stored(out).values()] == [key]


@pytest.mark.parametrize("name", ["source", "caption", "depth", "label_name", "label"])
def test_metadata_with_the_name_of_a_field_is_reached_by_the_advice(tmp_path, name):
    members = {}
    for key in "ab":
        members |= {f"{key}.jpg": jpeg(0), f"{key}.txt": "text", f"{key}.depth.npy": to_npy(np.zeros(1))}
        members[f"{key}.json"] = json.dumps({name: f"of {key}"})
    assert main(["index", str(write(tmp_path, {"0.tar": tarred(members)}))]) == 0
    with pytest.raises(OptionError, match="write metadata") as refusal:
        chosen(tmp_path, f"{name} > 'of a'" if name.startswith("label") else f"{name} == 'of a'")
    assert chosen(tmp_path, str(refusal.value).rpartition("write ")[2] + " == 'of a'") == {"0/a"}


@pytest.mark.parametrize(
    ("where", "told"),
    [
        ("label", "compare label with a value"),
        ("key > 'a'", "cannot be ordered"),
        ("metadata['height'] > 1", "no metadata 'height'"),
        ("score < 1" + "0" * 400, "53 bits"),
        ("not " * 900 + "safe", "nested too deeply"),
        ("score > " + "-" * 100_000 + "1", "nested too deeply"),
    ],
    ids=lambda text: text[:20],
)
def test_a_filter_that_cannot_be_meant_is_refused_briefly(ours, where, told):
    with pytest.raises(OptionError, match=told) as refusal:
        chosen(ours, where)
    assert len(str(refusal.value)) < 1000
