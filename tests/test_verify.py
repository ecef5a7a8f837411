import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import Counting, build, damage, jpeg, members, tree, write

import shardwriter


@pytest.fixture
def copy(full, out):
    return shutil.copytree(full, out)


def test_any_changed_byte_fails(cli, photos, out):
    (photos / "bad.jpg").write_bytes(b"junk")
    build(photos, out, size=16, shard_samples=7)
    assert cli("verify", out)[:2] == (0, f"{out}: all 12 samples are as they were written\n")
    chance = np.random.default_rng(0)
    for name, data in tree(out).items():
        for at in [0, len(data) - 1, *chance.integers(len(data), size=12)]:
            (out / name).write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
            assert cli("verify", out).status == 1, (name, at)
        (out / name).write_bytes(data)


def test_faults_are_named(cli, copy):
    key = next(iter(members(copy)))
    damage(copy, key, "latent.npy")
    (copy / "shard-000001.tar").rename(copy / "old.tar")
    os.truncate(copy / "shard-000002.tar", 1000)
    (copy / "shard-000003.index").unlink()
    result = cli("verify", copy)
    assert result.status == 1
    assert f"shard-000000.tar is damaged: latent.npy of sample {key}\n" in result.out
    for told in (
        "shard-000001.tar is missing",
        "old.tar is a stray",
        "shard-000002.tar has 1,000 bytes",
        "shard-000003.index is missing",
        "5 faults",
    ):
        assert told in result.out


def test_a_lost_index_is_rebuilt_to_the_byte(cli, out):
    items = [{"image": jpeg(n), "label": n, "Depth": np.zeros(2), "lang": "en", "score": n or None} for n in range(6)]
    build(items, out, shard_samples=2)
    before = tree(out)
    (out / "shard-000000.index").unlink()
    (out / "shard-000002.index").write_bytes(b"junk")
    assert "Rebuilt shard-000000.index, shard-000002.index" in cli("index", out).err
    assert tree(out) == before
    damage(out, next(iter(members(out))), "jpg")
    (out / "shard-000000.index").unlink()
    assert "damaged too" in cli("index", out).err


def test_history_is_checked_too(cli, photos, out):
    build(write(photos, {"bad.jpg": b"junk"}), out, size=16, shard_samples=7)
    first = tree(out)
    build(write(photos, {"001.txt": "edited", "worse.jpg": b"junk"}), out, update=True)
    only_older = [name for name in tree(out) if name.startswith("history/")]
    only_older += [name for name in first if name.startswith(("table-", "versions/"))]
    assert len(only_older) == 4
    for name in only_older:
        data = (out / name).read_bytes()
        (out / name).write_bytes(data[:-9] + bytes([data[-9] ^ 1]) + data[-8:])
        result = shardwriter.verify(out)
        assert (result.faults, len(result.faults_in_history)) == ([], 1), name
        (out / name).write_bytes(data)
    (out / only_older[0]).unlink()
    result = cli("verify", out)
    assert (result.status, "in version 1, which `shardwriter clean` deletes, shard-00000" in result.out) == (0, True)
    assert cli("clean", out).status == 0
    assert not shardwriter.verify(out).faults_in_history
    (newest,) = out.glob("versions/*2.json")
    newest.unlink()
    assert cli("verify", out).status == 1


def test_every_file_of_a_column_is_checked(cli, out):
    shutil.copytree(Path(__file__).with_name("data") / "format-2", out)
    files = [name for name in tree(out) if name.startswith(("columns/", "removed-"))]
    assert {name.partition(".")[2] for name in files} == {"index", "arrays", "arrays.index", "values"}
    for name in files:
        data = (out / name).read_bytes()
        (out / name).write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
        assert name in cli("verify", out).out
        (out / name).unlink()
        assert name in cli("verify", out).out
        (out / name).write_bytes(data)


def test_a_damaged_column_is_made_again_as_the_docs_say(photos, out):
    build(photos, out, size=8)
    shardwriter.add(out, encoders=[Counting()], quiet=True)
    (part,) = out.glob("columns/*.arrays")
    part.write_bytes(part.read_bytes()[::-1])
    assert not shardwriter.verify(out)
    shardwriter.add(out, drop="mean", quiet=True)
    shardwriter.clean(out)
    shardwriter.add(out, encoders=[Counting()], quiet=True)
    assert shardwriter.verify(out)
