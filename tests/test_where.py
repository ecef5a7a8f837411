"""Filters, against what plain Python says of the samples that the loader delivers."""

import json
import operator
import pickle
import random
import shutil

import numpy as np
import pytest
from helpers import build, jpeg, stored, tarred, write

import shardwriter
from shardwriter.cli import main
from shardwriter.errors import OptionError
from shardwriter.format.dataset import StoredDataset
from shardwriter.format.npy import to_npy
from shardwriter.format.where import Filter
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
    return passing(Filter.parse(where, dataset), map(dataset.shard_values, range(dataset.manifest.shards)))


def passing(test, shards):
    return {key for values in shards for key, passes in zip(values["key"], test.mask(values)) if passes}


def without_catalogs(folder, copy):
    """As format 1 has it."""
    return shutil.copytree(folder, copy, ignore=shutil.ignore_patterns("*.catalog"))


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


@pytest.mark.parametrize("has_catalogs", [True, False])
@pytest.mark.parametrize("kind", ["ours", "theirs"])
def test_random_filters_agree_with_plain_python(request, kind, has_catalogs, out):
    folder, chance = request.getfixturevalue(kind), random.Random(1)
    if not has_catalogs:
        folder = without_catalogs(folder, out)
    table, dataset = list(delivered(folder)), StoredDataset.open(folder)
    shards = [dataset.shard_values(shard) for shard in range(dataset.manifest.shards)]
    assert all((dataset.catalog(shard) is not None) == has_catalogs for shard in range(dataset.manifest.shards))
    assert len(table) == 60
    for _ in range(1500):
        where, holds = random_filter(chance, table, chance.randint(0, 3))
        keys = passing(Filter.parse(where, dataset), shards)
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


@pytest.mark.parametrize("name", ["depth", "label_name", "label"])
def test_metadata_with_the_name_of_a_field_is_reached_by_the_advice(tmp_path, name):
    members = {}
    for key in "ab":
        members |= {f"{key}.jpg": jpeg(0), f"{key}.txt": "text", f"{key}.depth.npy": to_npy(np.zeros(1))}
        members[f"{key}.json"] = json.dumps({name: f"of {key}"})
    assert main(["index", str(write(tmp_path, {"0.tar": tarred(members)}))]) == 0
    with pytest.raises(OptionError, match="write metadata") as refusal:
        chosen(tmp_path, f"{name} > 'of a'" if name.startswith("label") else f"{name} == 'of a'")
    assert chosen(tmp_path, str(refusal.value).rpartition("write ")[2] + " == 'of a'") == {"0/a"}


def test_source_and_caption_are_never_the_metadata_of_those_names(tmp_path, caplog):
    record = json.dumps({"source": "flickr", "caption": "alt"})
    assert (
        main(["index", str(write(tmp_path, {"0.tar": tarred({"a.jpg": jpeg(0), "a.txt": "text", "a.json": record})}))])
        == 0
    )
    assert chosen(tmp_path, "caption == 'text' and metadata['caption'] == 'alt'") == {"0/a"}
    assert chosen(tmp_path, "source == '0/a' and metadata['source'] == 'flickr'") == {"0/a"}
    assert 'write metadata["source"]' in caplog.text


def described(n):
    """Only samples after the first 64 have the keys `late` and `tags`."""
    captions = [[], [f"A Cat {n}"], [f"a dog {n}", "and a cat"]][n % 3]
    late = {"late": n, "tags": ["even" if n % 2 == 0 else "odd", n]} if n >= 80 else {}
    return {"source": f"{'ab'[n % 2]}/{n}", "captions": captions, "caption": (captions or [""])[0], **late}


@pytest.fixture(scope="module")
def captioned(tmp_path_factory):
    root = tmp_path_factory.mktemp("captioned")
    image = jpeg(0, (16, 16))
    items = [
        {"id": one.pop("source"), "image": image, "caption": one.pop("captions"), "metadata": one}
        for one in ({key: value for key, value in described(n).items() if key != "caption"} for n in range(90))
    ]
    build(items, root / "out", shard_samples=40)
    return root / "out", without_catalogs(root / "out", root / "bare")


@pytest.mark.parametrize(
    "where",
    [
        "'cat' in caption",
        "'cat' in caption.lower()",
        "'dog' not in caption",
        "caption",
        "caption == '' or caption in ['A Cat 1', 'a dog 2']",
        "'and a cat' in captions",
        "source.startswith('a/') and not source.endswith(('0', '2'))",
        "source in ('a/4', 'b/5', 'c/6')",
        "late and late >= 85",
        "tags and ('odd' in tags or 82 in tags)",
        "tags == ['even', 80]",
        "tags is None",
    ],
)
def test_captions_sources_and_late_keys_filter_as_in_python(captioned, where):
    everything = [{"late": None, "tags": None} | described(n) for n in range(90)]
    expected = {one["source"] for one in everything if eval(where, {}, one)}
    for folder in captioned:
        assert {one["source"] for one in shardwriter.ls(folder, where=where)} == expected


def test_a_filter_says_what_it_reads_and_can_be_pickled(captioned):
    dataset = StoredDataset.open(captioned[0])
    test = Filter.parse("late > 84 and 'a' in caption and width > 0", dataset)
    assert test.names == ("late", "caption", "width")
    assert pickle.loads(pickle.dumps(test)).select(dataset, 2).tolist() == test.select(dataset, 2).tolist()
    with pytest.raises(OptionError, match="did you mean 'late'"):
        Filter.parse("lates > 1", dataset)


@pytest.mark.parametrize(
    ("where", "told"),
    [
        ("label", "compare label with a value"),
        ("1 in caption", "cannot contain 1"),
        ("cat in caption", "text needs quotes"),
        ("'a' in score", "holds numbers"),
        ("score.lower() == 'a'", "not text"),
        ("caption.upper() == 'A'", "compare fields"),
        ("source.startswith(['a'])", "tuple of texts"),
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
