"""Any history of edits, appends, updates, prunes and kills ends with the samples of a fresh build.

Its sources have files of the same names, two are folders of the same name, and each has its own table or labels.

SHARDWRITER_HISTORIES=100-600 runs those seeds instead of the first few.
"""

import json
import os
import random
import shutil
import signal
import tarfile
from itertools import count

import pytest
from helpers import Counting, build, jpeg, tree, write
from kills import attempt

from shardwriter.commands.verify import verify
from shardwriter.errors import BuildError, OptionError
from shardwriter.format import names
from shardwriter.format.dataset import StoredDataset
from shardwriter.format.versions import files_of

SEEDS = range(*map(int, os.environ.get("SHARDWRITER_HISTORIES", "0-8").split("-")))
STEPS = 10
FILE_NAMES = [f"{number}.jpg" for number in range(40)]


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
    def __init__(self, root, seed):
        self.root, self.dest, self.chance, self.serial = root, root / "out", random.Random(seed), count(1)
        self.names = {root / "a/images": "images", root / "b/images": "second", root / "c": "c"}
        self.folders = list(self.names)
        self.flags = {
            root / "a/images": {"captions": root / "a.csv"},
            root / "b/images": {"captions": root / "b.csv", "labels": root / "b.txt", "source_name": "second"},
            root / "c": {"captions": ["none"], "labels": root / "c.txt"},
        }
        self.size, self.excluded = 8, {self.folders[0]: set()}  # what the user has asked for so far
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
        options = {"size": self.size, "shard_samples": 3, "max_rejects": 1, **self.flags[self.folders[0]]}
        while self.chance.random() < 0.4 and not (self.dest / names.MANIFEST).exists():
            self.edit()
            attempt(self.folders[0], self.dest, self.chance.randrange(20), {}, options)
        if not (self.dest / names.MANIFEST).exists():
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
            options |= chance.choice([{"size": chance.choice([8, 12])}, {"shard_samples": chance.randint(1, 4)}])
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
        self.size = options.get("size", self.size)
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
            build(source, folder, size=self.size, max_rejects=1, encoders=[Counting()], **self.flags[source])
            excluded = self.excluded.get(source, ())
            samples |= {key: one for key, one in published(folder).items() if one["json"]["source"] not in excluded}
        return samples


@pytest.mark.parametrize("seed", SEEDS)
def test_any_history_ends_with_the_samples_of_a_fresh_build(tmp_path, seed):
    history = History(tmp_path, seed)
    history.first_build()
    for _ in range(STEPS):
        history.step()
    history.run(history.held_sources(), {"update": True, "append": False, "prune": True, "max_rejects": 1})
    assert published(history.dest) == history.fresh(history.held_sources())
