"""The compact forms in which a build holds something for each of millions of samples."""

from array import array

import numpy as np
import pytest
from helpers import build, photo_folder, write

from shardwriter.building.stored import samples
from shardwriter.building.stored.ledger import ROW
from shardwriter.sources.packed import Runs, appended


def test_an_array_widens_when_a_number_needs_it():
    numbers, expected = array("b"), [0, 127, 128, -5, 2**31, 2**62]
    for number, item_bytes in zip(expected, [1, 1, 4, 4, 8, 8]):
        numbers = appended(numbers, number)
        assert numbers.itemsize == item_bytes
    assert numbers.tolist() == expected
    with pytest.raises(OverflowError):
        appended(numbers, 2**63)


def test_runs_give_back_every_number():
    runs, expected = Runs(), [7, 7, 0, 2**64 - 1, 2**64 - 1, 7]
    for number in expected:
        runs.append(number)
    assert [runs[at] for at in range(len(expected))] == expected


@pytest.mark.parametrize("count", [0, 1, 2000])
def test_keys_that_start_alike_or_come_twice_are_sorted_stably(count):
    rng, rows = np.random.default_rng(0), np.zeros(count, ROW)
    rows["key"] = [f"{start:08x}{end:016x}" for start, end in rng.integers([900, 3], size=(count, 2))]
    assert samples._order_of_keys(rows).tolist() == np.argsort(rows["key"], kind="stable").tolist()


def test_an_update_compares_its_inputs_piece_by_piece(tmp_path, out, monkeypatch):
    monkeypatch.setattr(samples, "_PIECE_ROWS", 4)
    sources = [photo_folder(tmp_path / "a", 9), photo_folder(tmp_path / "b", 6)]
    build(sources, out, size=8, shard_samples=2)
    write(sources[1], {"003.txt": "a better caption"})
    assert build(sources, out, update=True).changes == (0, 1, 0)
    assert len(list(out.glob("history/*"))) == 1
