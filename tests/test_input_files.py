"""An update opens only those shards and Parquet files that have changed, and still ends as a fresh build does."""

import io
import json
import os
import random
from itertools import count

import pyarrow as pa
import pytest
from helpers import build, column, jpeg, rejects, spoiled, stored, tarred, write
from pyarrow import parquet

import shardwriter
from shardwriter.errors import BuildError, OptionError

_TICKS = count(1)


def as_shard(rows):
    members = {}
    for row in rows:
        name = row["caption"].replace(" ", "-")
        members |= {f"{name}.jpg": row["image"], f"{name}.txt": row["caption"].encode(), f"{name}.exif": b"a place"}
        members[f"{name}.cls"] = str(row["label"]).encode()
    return tarred(members)


def as_parquet(rows, class_names=None):
    table, file = pa.Table.from_pylist(rows), io.BytesIO()
    if class_names:
        described = {"info": {"features": {"label": {"names": class_names}}}}
        table = table.replace_schema_metadata({"huggingface": json.dumps(described)})
    parquet.write_table(table, file)
    return file.getvalue()


KINDS = {"tar": as_shard, "parquet": as_parquet}


def put(file, content):
    write(file.parent, {file.name: content})
    os.utime(file, (0, next(_TICKS)))  # A file system's clock may not tick between two edits.


def rows_of(numbers, labels=("cat", "dog")):
    return [{"image": jpeg(n, (16, 16)), "caption": f"photo {n}", "label": labels[n % len(labels)]} for n in numbers]


def outcome(dest, manifest):
    """What must not depend on the way in which a dataset came about. The numbers of its classes do."""
    names = manifest.class_names
    samples = {
        path: (one["key"], one["caption"], one["raw"]["jpg"], names[one["label"]] if names else one["label"])
        for path, one in stored(dest).items()
    }
    return samples, manifest.notes, rejects(dest)


@pytest.mark.parametrize("labels", [("cat", "dog"), (0, 1)])
@pytest.mark.parametrize("options", [{}, {"limit": 11}])
@pytest.mark.parametrize("kind", KINDS)
def test_an_update_opens_no_file_that_has_not_changed(tmp_path, kind, options, labels):
    folder, dest = tmp_path / "in", tmp_path / "out"
    files = [folder / f"{number:03d}.{kind}" for number in range(4)]
    for number, file in enumerate(files[:3]):
        put(file, KINDS[kind](rows_of(range(3 * number, 3 * number + 3), labels)))
    build(folder, dest, shard_samples=2, **options)

    put(files[3], KINDS[kind](rows_of(range(9, 12), labels)))
    with spoiled(files[1], files[2]):  # The first file shows what kind they all are.
        with pytest.raises(BuildError, match=f"{2 if options else 3} new"):
            build(folder, dest, shard_samples=2, **options)
        build(None, dest, update=True)

    rows = rows_of(range(6, 9), labels)
    rows[0]["image"] = jpeg(99, (16, 16))
    put(files[2], KINDS[kind](rows))
    with spoiled(files[1]):
        updated = build(None, dest, update=True)
    fresh = build(folder, tmp_path / "fresh", shard_samples=2, **options)
    assert outcome(dest, updated) == outcome(tmp_path / "fresh", fresh)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("kind", KINDS)
def test_any_edits_of_the_files_end_as_a_fresh_build(tmp_path, kind, seed):
    chance, folder, dest = random.Random(seed), tmp_path / "in", tmp_path / "out"
    labels = chance.choice([("cat", "dog", "eel", "fox", "gnu"), (0, 1, 2)])
    options = {"max_rejects": 1, "shard_samples": 3, "limit": chance.choice([None, 7])}

    def put_some(number):
        rows = rows_of(chance.sample(range(20), chance.randint(2, 4)), labels)
        if chance.random() < 0.25:
            rows[1]["image"] = b"junk"
        put(folder / f"{number:03d}.{kind}", KINDS[kind](rows))

    for number in range(3):
        put_some(number)
    build(folder, dest, **options)
    for step in range(5):
        if chance.random() < 0.25:
            (folder / f"{chance.randint(2, 4):03d}.{kind}").unlink(missing_ok=True)
        else:
            put_some(chance.randrange(5))
        updated = build(None, dest, update=True, prune=True, max_rejects=1)
        fresh = tmp_path / f"fresh-{step}"
        assert outcome(dest, updated) == outcome(fresh, build(folder, fresh, **options))


@pytest.mark.parametrize("kind", KINDS)
def test_a_deleted_file_still_needs_prune(tmp_path, kind):
    for number in range(3):
        put(tmp_path / f"in/{number:03d}.{kind}", KINDS[kind](rows_of([2 * number, 2 * number + 1])))
    build(tmp_path / "in", tmp_path / "out")
    (tmp_path / f"in/001.{kind}").unlink()
    with pytest.raises(BuildError, match="would remove 2 "):
        build(None, tmp_path / "out", update=True)
    assert build(None, tmp_path / "out", update=True, prune=True).changes == (0, 0, 2)


def test_names_after_bare_numbers_in_skipped_files_are_refused(tmp_path):
    for number in range(2):
        put(tmp_path / f"in/{number:03d}.tar", as_shard(rows_of([number], (0, 1))))
    build(tmp_path / "in", tmp_path / "out")
    put(tmp_path / "in/002.tar", as_shard(rows_of([2])))
    with pytest.raises(OptionError, match="numbers and then the name"):
        build(None, tmp_path / "out", update=True)


def test_a_parquet_file_that_names_images_is_read_again(tmp_path):
    for number in range(2):
        put(tmp_path / f"{number}.jpg", jpeg(number))
        rows = [
            {"image": {"bytes": jpeg(9) if row else None, "path": str(tmp_path / f"{number}.jpg")}} for row in (0, 1)
        ]
        put(tmp_path / f"in/{number}.parquet", as_parquet(rows))
    build(tmp_path / "in", tmp_path / "out")
    put(tmp_path / "1.jpg", jpeg(2))
    with pytest.raises(BuildError, match="1 changed"):
        build(tmp_path / "in", tmp_path / "out")


def test_a_parquet_file_without_class_names_follows_a_change_of_the_one_before_it(tmp_path):
    for number, names in enumerate([["cat", "dog"], ["cat", "dog"], None]):
        put(tmp_path / f"in/{number}.parquet", as_parquet(rows_of([number], (0,)), names))
    build(tmp_path / "in", tmp_path / "out")
    put(tmp_path / "in/1.parquet", as_parquet(rows_of([1], (0,)), ["dog", "cat"]))
    build(None, tmp_path / "out", update=True)
    assert column(tmp_path / "out", "label") == {"0.parquet/0": 0, "1.parquet/0": 1, "2.parquet/0": 1}


@pytest.mark.parametrize("kind", KINDS)
def test_a_removed_sample_of_a_skipped_file_stays_out(tmp_path, kind):
    dest = tmp_path / "out"
    files = [tmp_path / f"in/{number:03d}.{kind}" for number in range(4)]
    for number, file in enumerate(files[:2]):
        put(file, KINDS[kind](rows_of([2 * number, 2 * number + 1])))
    build(tmp_path / "in", dest, shard_samples=2)
    shardwriter.remove(dest, where='caption == "photo 2"')
    put(files[2], KINDS[kind](rows_of([4])))
    build(None, dest, update=True)
    put(files[3], KINDS[kind](rows_of([5])))
    with spoiled(files[1], files[2]):
        build(None, dest, update=True)
    assert sorted(column(dest, "caption").values()) == [f"photo {number}" for number in (0, 1, 3, 4, 5)]


def test_two_names_in_a_shard_that_give_one_key_make_one_sample_and_a_reject(tmp_path):
    folder, dest = tmp_path / "in", tmp_path / "out"
    rows = rows_of(range(3))
    rows[0]["caption"], rows[2]["caption"] = "caf\u00e9", "cafe\u0301"
    put(folder / "000.tar", as_shard(rows))
    put(folder / "001.tar", as_shard(rows_of(range(3, 6))))
    assert build(folder, dest).samples == 5
    put(folder / "002.tar", as_shard(rows_of(range(6, 9))))
    updated = build(None, dest, update=True)
    assert (updated.samples, updated.rejects, updated.changes) == (8, {"duplicate id": 1}, (3, 0, 0))


@pytest.mark.parametrize("kind", KINDS)
def test_two_files_whose_names_give_the_same_keys_are_refused(tmp_path, kind):
    for name in ("caf\u00e9", "cafe\u0301"):
        put(tmp_path / f"in/{name}.{kind}", KINDS[kind](rows_of(range(3))))
    if len(os.listdir(tmp_path / "in")) == 1:
        pytest.skip("this file system takes the two names for one")
    with pytest.raises(BuildError, match="accents"):
        build(tmp_path / "in", tmp_path / "out")
