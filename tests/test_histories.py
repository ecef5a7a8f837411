"""Random histories of commands, many of which are killed.

In the first kind, any history of edits, appends, updates and prunes ends with the samples of a fresh build. Its sources
have files of the same names, two are folders of the same name, and each has its own table or labels.

The second kind has `add`, `remove` and `clean` as well, on a disk and in a bucket. Every version must be what a plain
model says, also to a reader that runs throughout.

SHARDWRITER_HISTORIES=100-600 runs those seeds instead of the first few.
"""

import io
import json
import math
import os
import random
import shutil
import signal
import tarfile
import threading
from dataclasses import dataclass, replace
from itertools import count

import numpy as np
import pyarrow.parquet
import pytest
from helpers import Counting, build, is_whole, jpeg, tree, write
from kills import attempt, attempt_command
from PIL import Image

import shardwriter
from shardwriter.commands.verify import verify
from shardwriter.errors import BuildError, DatasetError, OptionError
from shardwriter.format import names
from shardwriter.format.dataset import StoredDataset
from shardwriter.format.versions import files_of
from shardwriter.loaders import Loader
from shardwriter.storage import open_store

CHOSEN_SEEDS = range(*map(int, os.environ.get("SHARDWRITER_HISTORIES", "0-0").split("-")))
STEPS = 10
FILE_NAMES = [f"{number}.jpg" for number in range(40)]
SQUARES = [{"size": 8}, {"size": 12}]
RESOLUTIONS = [
    {"resolutions": [8, 12], "bucket_step": 4},
    {"resolutions": [8, 12, 16], "bucket_step": 4},
    {"buckets": 12, "bucket_step": 4},
]


def published(dest):
    """The members of each sample that the manifest has, by key."""
    dataset, samples = StoredDataset.open(dest), {}
    table, class_names = dataset.table, dataset.manifest.class_names
    for shard in range(len(table.shards)):
        with tarfile.open(dest / table.name(shard)) as tar:
            for member in tar:
                key, _, suffix = member.name.partition(".")
                assert suffix not in samples.setdefault(key, {})
                samples[key][suffix] = tar.extractfile(member).read()
    for members in samples.values():  # a class's number depends on when it came
        described = json.loads(members["json"])
        assert int(members.pop("cls")) == described["label"]
        members["json"] = described | {"label": described["label"] >= 0 and class_names[described["label"]]}
    return samples


def strays(dest):
    needed = {names.MANIFEST, names.MARKER, *names.FOLLOWERS}
    for version in range(1, StoredDataset.open(dest).manifest.dataset_version + 1):
        needed |= files_of(StoredDataset.open(dest, version=version))
    # A kill just before a commit leaves its small files to `clean`.
    return {name for name in tree(dest).keys() - needed if not names.is_small_file_of_a_build(name)}


class History:
    def __init__(self, root, seed, geometries):
        self.geometries = geometries  # the options for the sizes, among which updates choose
        self.root, self.dest, self.chance, self.serial = root, root / "out", random.Random(seed), count(1)
        self.names = {root / "a/images": "images", root / "b/images": "second", root / "c": "c"}
        self.folders = list(self.names)
        self.flags = {
            root / "a/images": {"captions": root / "a.csv"},
            root / "b/images": {"captions": root / "b.csv", "labels": root / "b.txt", "source_name": "second"},
            root / "c": {"captions": ["none"], "labels": root / "c.txt"},
        }
        self.geometry, self.excluded = geometries[0], {self.folders[0]: set()}  # what the user has asked for so far
        for folder in self.folders:
            self.put(folder / "stays.jpg", jpeg(next(self.serial), (16, 16)))
            for _ in range(self.chance.randint(1, 5)):
                self.put(self.new_name(folder), jpeg(next(self.serial), (16, 16)))
            self.describe(folder)

    def describe(self, folder):
        """Write its table and its labels anew, with a few rows that differ."""
        flags, some = self.flags[folder], self.chance.sample(FILE_NAMES[:8], 2)
        words = {name: f"{self.names[folder]}-{int(name in some)}" for name in ["stays.jpg", *FILE_NAMES]}
        if flags["captions"] != ["none"]:
            self.put(flags["captions"], "file_name,text\n" + "".join(f"{n},{w} of {n}\n" for n, w in words.items()))
        if "labels" in flags:
            self.put(flags["labels"], "".join(f"{name} {word}\n" for name, word in words.items()))

    def new_name(self, folder):
        return folder / self.chance.choice([name for name in FILE_NAMES if not (folder / name).exists()][:3])

    def put(self, path, content):
        write(path.parent, {path.name: content})
        os.utime(path, (0, next(self.serial)))  # a file system's clock may not tick between two edits

    def images(self, folder):
        return sorted(path for path in folder.glob("*.jpg") if path.name != "stays.jpg")

    def edit(self):
        folder, fresh = self.chance.choice(self.folders), jpeg(next(self.serial), (16, 16))
        edit = self.chance.choice(
            ["table", "add", "image", "caption", "rename", "overwrite", "duplicate", "delete", "spoil"]
        )
        if edit == "add" or not self.images(folder):
            self.put(self.new_name(folder), fresh)
            return
        image = self.chance.choice(self.images(folder))
        if edit == "image":
            self.put(image, fresh)
        elif edit == "caption":
            self.put(image.with_suffix(".txt"), f"caption {next(self.serial)}")
        elif edit == "table":
            self.describe(folder)
        elif edit == "rename":
            image.rename(self.new_name(folder))
        elif edit == "overwrite":
            image.rename(self.chance.choice(self.images(folder)))
        elif edit == "duplicate":
            self.put(self.new_name(folder), image.read_bytes())
        elif edit == "delete":
            image.unlink()
        else:
            self.put(image, b"junk")

    def first_build(self):
        options = {**self.geometry, "shard_samples": 3, "max_rejects": 1, **self.flags[self.folders[0]]}
        while self.chance.random() < 0.4 and not (self.dest / names.version_name(1)).exists():
            self.edit()
            attempt(self.folders[0], self.dest, self.chance.randrange(20), {}, options)
        if not (self.dest / names.version_name(1)).exists():
            build(self.folders[0], self.dest, encoders=[Counting()], **options)

    def held_sources(self):
        held = [one for one in self.folders if self.names[one] in StoredDataset.open(self.dest).manifest.sources]
        return self.chance.sample(held, len(held))

    def some_command(self):
        chance = self.chance
        kind = chance.choice(["update", "update", "append", "append and update"])
        options = {"update": "update" in kind, "append": "append" in kind, "max_rejects": 1}
        options["prune"] = options["update"] and chance.random() < 0.6
        sources = self.held_sources() if kind == "update" else [chance.choice(self.folders)]
        if kind != "update" and (sources[0] not in self.held_sources() or chance.random() < 0.2):
            options |= self.flags[sources[0]]
        if kind == "update" and chance.random() < 0.3:
            options |= chance.choice([chance.choice(self.geometries), {"shard_samples": chance.randint(1, 4)}])
        if options["prune"] and self.images(sources[0]) and chance.random() < 0.3:
            options["exclude"] = self.root / f"list-{next(self.serial)}.txt"
            options["exclude"].write_text(chance.choice(self.images(sources[0])).name)
        return sources, options

    def step(self):
        for _ in range(self.chance.choice([0, 1, 1, 2, 4])):
            self.edit()
        sources, options = self.some_command()
        if self.chance.random() < 0.45:
            self.run_killed(sources, options)
        else:
            self.run(sources, options)

    def run_killed(self, sources, options):
        before, manifest = published(self.dest), StoredDataset.open(self.dest).manifest
        assert attempt(sources, self.dest, self.chance.randrange(36), {}, options) in (0, 2, -signal.SIGKILL)
        if StoredDataset.open(self.dest).manifest == manifest:
            assert published(self.dest) == before
        else:
            self.check_samples(before, sources, options)

    def run(self, sources, options):
        before = published(self.dest)
        try:
            changes = build(sources, self.dest, encoders=[Counting()], **options).changes
        except (BuildError, OptionError) as error:
            assert published(self.dest) == before
            if "--prune" in str(error):
                assert not options["prune"]
                assert before.keys() - self.fresh(self.held_sources()).keys()
            else:
                assert "--update as well" in str(error)
                assert not options["update"]
            return
        after = self.check_samples(before, sources, options)
        assert (changes.added, changes.removed) == (len(after.keys() - before), len(before.keys() - after))
        assert changes.changed >= sum(after[key] != before[key] for key in after.keys() & before.keys())
        if options["update"]:
            assert not list(verify(StoredDataset.open(self.dest)))
            assert not strays(self.dest)

    def check_samples(self, before, sources, options):
        """After a command that has published."""
        self.geometry = next((one for one in self.geometries if one.items() <= options.items()), self.geometry)
        for source in sources:  # a new one starts with the lists of all the others
            excluded = self.excluded.setdefault(source, set().union(*self.excluded.values()))
            if "exclude" in options:
                excluded.add(options["exclude"].read_text())
        after, expected = published(self.dest), self.fresh(sources)
        if options["append"]:
            updated = [self.names[source] for source in sources] if options["update"] else []
            for key, members in before.items():
                path = members["json"]["source"]
                if not any(key == names.sample_key(name, path) for name in updated):
                    assert expected.setdefault(key, members) == members
        assert after == expected
        if not options["prune"]:
            assert len(after) >= len(before)
        return after

    def fresh(self, sources):
        """Each source as a build of its own gives it."""
        folder, samples = self.root / "fresh", {}
        for source in sources:
            shutil.rmtree(folder, ignore_errors=True)
            build(source, folder, max_rejects=1, encoders=[Counting()], **self.geometry, **self.flags[source])
            excluded = self.excluded.get(source, ())
            samples |= {key: one for key, one in published(folder).items() if one["json"]["source"] not in excluded}
        return samples


@pytest.mark.parametrize("seed", CHOSEN_SEEDS or range(8))
@pytest.mark.parametrize("geometries", [SQUARES, RESOLUTIONS], ids=["squares", "resolutions"])
def test_any_history_ends_with_the_samples_of_a_fresh_build(tmp_path, seed, geometries):
    history = History(tmp_path, seed, geometries)
    history.first_build()
    for _ in range(STEPS):
        history.step()
    history.run(history.held_sources(), {"update": True, "append": False, "prune": True, "max_rejects": 1})
    assert published(history.dest) == history.fresh(history.held_sources())


@dataclass(frozen=True)
class Sample:
    image: int  # the seed of its picture
    caption: str  # in its text file
    replaced: str | None = None
    score: float | None = None


@dataclass(frozen=True)
class Model:
    """One version."""

    samples: dict[str, Sample]  # by the name of the file
    has_mean: bool = False
    rejected: frozenset[str] = frozenset()  # the new names of removed pictures

    def expected(self):
        """In the form that `delivered` gives."""
        return {
            name: (one.replaced or one.caption, one.score, mean_of(one.image) if self.has_mean else None)
            for name, one in self.samples.items()
        }


def image_of(seed):
    return jpeg(seed, (16, 16))


def mean_of(seed):
    return np.asarray(Image.open(io.BytesIO(image_of(seed)))).mean(axis=(0, 1)).round(2).tolist()


def open_loader(place, version=None):
    version = version or shardwriter.info(place).dataset_version
    offered = StoredDataset.open(place, version=version).manifest.fields
    fields = [field for field in ("image", "source", "caption", "score", "mean") if field in offered]
    return Loader(place, 4, fields=fields, version=version, workers=1)


def delivered(loader):
    """One epoch, without the samples that stand in for removed ones."""
    samples = {}
    for batch in loader:
        for row, name in enumerate(batch["source"]):
            if not batch["padding"][row]:
                assert name not in samples
                score = float(batch["score"][row]) if "score" in batch else math.nan
                mean = batch["mean"][row].double().numpy().round(2).tolist() if "mean" in batch else None
                samples[name] = batch["caption"][row], None if math.isnan(score) else score, mean
    return samples


class Reader(threading.Thread):
    """Reads epoch after epoch, and moves on to the newest version now and then."""

    def __init__(self, place):
        super().__init__(daemon=True)
        self.place, self.stop = place, threading.Event()
        self.epochs, self.errors = [], []

    def run(self):
        while not self.stop.is_set():
            try:
                loader = open_loader(self.place)
                for _ in range(6):
                    self.epochs.append((loader.version, delivered(loader)))
                    self.stop.wait(0.05)
            except Exception as error:
                self.errors.append(error)


class GrowingHistory:
    def __init__(self, root, place, seed):
        self.root, self.place, self.chance, self.serial = root, place, random.Random(seed), count(1000)
        self.folder, self.files = root / "photos", {}
        for _ in range(8):
            self.put(self.new_name(), next(self.serial))
        build(self.folder, place, shard_samples=3)
        self.versions, self.cleaned = [Model(dict(self.files))], set()
        self.removed = []  # each a name and its sample
        self.running = {1: open_loader(place)}  # by version

    @property
    def newest(self):
        return self.versions[-1]

    def new_name(self):
        return f"file{next(self.serial)}.jpg"

    def put(self, name, image):
        self.files[name] = Sample(image, f"caption{next(self.serial)}")
        for path, content in ((name, image_of(image)), (name.replace("jpg", "txt"), self.files[name].caption)):
            os.utime(write(self.folder, {path: content}) / path, (0, next(self.serial)))

    def delete(self, name):
        for path in (name, name.replace("jpg", "txt")):
            (self.folder / path).unlink()
        return self.files.pop(name)

    def is_removed(self, name, sample):
        return any(name == gone or sample.image == its.image for gone, its in self.removed)

    def some_names(self, most):
        return self.chance.sample(sorted(self.newest.samples), self.chance.randint(1, most))

    def update(self):
        """Each kind of change gives the command, its arguments and options, and the version that it must commit."""
        self.put(self.new_name(), next(self.serial))
        for edit in self.chance.sample(["caption", "image", "rename", "delete"], 2):
            name = self.chance.choice(sorted(self.files))
            if edit == "delete":
                self.delete(name)
            elif edit == "rename":
                self.put(self.new_name(), self.delete(name).image)
            else:
                self.put(name, next(self.serial) if edit == "image" else self.files[name].image)

        old, samples = self.newest.samples, {}
        by_image = {sample.image: sample for sample in old.values()}
        for name, sample in self.files.items():
            if not self.is_removed(name, sample):
                earlier = old.get(name) or by_image.get(sample.image, sample)
                replaced = earlier.replaced if earlier.caption == sample.caption else None
                samples[name] = replace(sample, replaced=replaced, score=earlier.score)
        options = {"update": True, "prune": True, "encoders": [Counting()] if self.newest.has_mean else []}
        rejected = frozenset(self.files.keys() - samples.keys() - {name for name, _ in self.removed})
        return "build", (), options, replace(self.newest, samples=samples, rejected=rejected)

    def add_or_drop_mean(self):
        options = {"drop": "mean"} if self.newest.has_mean else {"encoders": [Counting()]}
        return "add", (), options, replace(self.newest, has_mean=not self.newest.has_mean)

    def join(self):
        samples, rows = dict(self.newest.samples), ["source,caption,score"]
        for name in self.some_names(3):
            samples[name] = replace(samples[name], replaced=f"better{next(self.serial)}", score=next(self.serial) + 0.5)
            rows.append(f"{name},{samples[name].replaced},{samples[name].score}")
        table = write(self.root, {"table.csv": "\n".join(rows)}) / "table.csv"
        options = {"table": table, "on": "source", "replace_captions": True}
        return "add", (), options, replace(self.newest, samples=samples)

    def remove(self):
        gone = self.some_names(2)
        samples = {name: sample for name, sample in self.newest.samples.items() if name not in gone}
        return "remove", (gone,), {"on": "source"}, replace(self.newest, samples=samples)

    def step(self):
        kinds = [self.update, self.update, self.add_or_drop_mean, self.join, self.join, self.remove, self.remove, None]
        kind = self.chance.choice(kinds) if len(self.newest.samples) > 4 else self.update
        if kind is None or (self.removed and self.chance.random() < 0.2):
            self.clean()
        else:
            self.change(*kind())
        self.check_versions()

    def change(self, command, arguments, options, model):
        options, is_finished = {**options, "quiet": True}, True
        if self.chance.random() < 0.5:
            status = attempt_command(command, self.place, self.chance.randrange(30), *arguments, **options)
            assert status in (0, -signal.SIGKILL)
            is_finished = self.chance.random() < 0.6
        was_committed = shardwriter.info(self.place).dataset_version > len(self.versions)
        if is_finished:
            getattr(shardwriter, command)(self.place, *arguments, **options)
        if (is_finished or was_committed) and model != self.newest:
            if command == "remove":
                self.removed += [(name, self.newest.samples[name]) for name in arguments[0]]
            self.versions.append(model)
            self.running[len(self.versions)] = open_loader(self.place)
        assert shardwriter.info(self.place).dataset_version == len(self.versions)
        if is_finished and command == "build":
            assert is_whole(self.place)

    def clean(self):
        keep = self.chance.choice([1, 2, 5])
        left = [number for number in range(1, len(self.versions) + 1) if number not in self.cleaned]
        with_removed = [
            number for number in left if any(self.is_removed(*one) for one in self.versions[number - 1].samples.items())
        ]
        if self.chance.random() < 0.5:
            status = attempt_command("clean", self.place, self.chance.randrange(20), keep=keep)
            assert status in (0, -signal.SIGKILL)
        self.cleaned.update(left[:-keep], with_removed)
        kept = shardwriter.clean(self.place, keep=keep).kept
        assert kept == [number for number in left if number not in self.cleaned]

        everything = self.every_byte()
        for name, sample in self.removed:
            traces = [name, sample.caption, sample.replaced or name]
            assert not [trace for trace in traces if trace.encode() in everything]
            assert image_of(sample.image) not in everything

    def every_byte(self):
        store = open_store(self.place)
        files = {file.name: store.read(file.name) for file in store.walk()}
        parquet = [data for name, data in files.items() if name.endswith(".values")]  # These are compressed.
        values = [pyarrow.parquet.read_table(io.BytesIO(data)).to_pydict() for data in parquet]
        return b"".join([*files.values(), repr(values).encode()])

    def check_versions(self):
        for number, loader in list(self.running.items())[-3:]:
            if number in self.cleaned:
                with pytest.raises(DatasetError, match="deleted by `shardwriter clean`"):
                    open_loader(self.place, number)
            else:
                assert delivered(loader) == self.versions[number - 1].expected()
        # Opened again, an older version withholds the samples that have been removed since.
        number = self.chance.choice([number for number in self.running if number not in self.cleaned])
        assert delivered(open_loader(self.place, number)) == self.without_removed(number)

    def without_removed(self, number):
        model = self.versions[number - 1]
        return {name: one for name, one in model.expected().items() if not self.is_removed(name, model.samples[name])}


@pytest.mark.parametrize(
    ("where", "seed"),
    [("disk", seed) for seed in CHOSEN_SEEDS or range(3)] + [("s3", seed) for seed in CHOSEN_SEEDS[:1] or [4]],
)
def test_every_version_is_what_a_model_says_to_every_reader(tmp_path, request, where, seed):
    place = f"{request.getfixturevalue('s3').url if where == 's3' else tmp_path}/out"
    history, reader = GrowingHistory(tmp_path, place, seed), Reader(place)
    reader.start()
    try:
        for _ in range(STEPS):
            history.step()
        history.clean()
    finally:
        reader.stop.set()
        reader.join()

    assert reader.epochs
    for number, samples in reader.epochs:  # A removal may have come just as the reader opened its version.
        whole = history.versions[number - 1].expected()
        assert history.without_removed(number).items() <= samples.items() <= whole.items()
    assert [error for error in reader.errors if "deleted by `shardwriter clean`" not in str(error)] == []
