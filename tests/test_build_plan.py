"""The plan of a build is one value: the same in every process, and the same for the dry run and the build."""

import dataclasses
import multiprocessing
import pickle
import tracemalloc

import pytest
from helpers import Counting, build, jpeg, photo_folder, picture, stored, tree, write
from kills import kill

from shardwriter.building.context import read_context
from shardwriter.building.inputs.gather import find_inputs, gather_inputs
from shardwriter.building.planning.diff import Rule
from shardwriter.building.planning.plan import PlannedWork, listed_jobs, plan_build
from shardwriter.building.settings.request import read_request
from shardwriter.errors import BuildError
from shardwriter.sources import Content, Record, Source
from shardwriter.sources.source import LazyRecords


def planned(source, dest, options):
    """The plan, with the listing and the stored samples that it was made from."""
    request = read_request(dest, options)
    inputs = gather_inputs(request, find_inputs(request, source))
    samples = read_context(request, inputs, [], request.destination).stored
    rule = Rule(request.options.update, request.options.append, request.rereads)
    return plan_build(inputs.listing, samples, rule), inputs.listing, samples


def plan_and_paths(source, dest, options):
    plan, listing, _ = planned(source, dest, options)
    return plan, [job.record.path for job in listed_jobs(plan, listing, plan.to_make)]


@pytest.fixture
def edited(tmp_path, out):
    """A source of which 3 images are new, 2 changed and 1 removed since `out` was built."""
    source = photo_folder(tmp_path / "in", 20)
    build(source, out, shard_samples=4)
    photo_folder(source, 3, start=20)
    write(source, {"001.txt": "edited", "002.jpg": picture(99)})
    (source / "003.jpg").unlink()
    return source


def test_another_process_derives_an_equal_plan(edited, tmp_path, out, monkeypatch):
    commands = [(edited, out, {"update": True}), (edited, tmp_path / "new", {"seed": 1})]
    monkeypatch.setenv("PYTHONHASHSEED", "12345")
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        theirs = pool.starmap(plan_and_paths, commands)
    assert theirs == [plan_and_paths(*command) for command in commands]
    assert sorted(theirs[0][1]) == ["001.jpg", "002.jpg", "020.jpg", "021.jpg", "022.jpg"]

    write(edited, {"004.txt": "edited too"})
    for (plan, _), command in zip(theirs, commands):
        assert plan != planned(*command)[0]


def test_a_plan_cannot_be_changed(edited, out):
    plan, _, _ = planned(edited, out, {"update": True})
    for one in (plan, pickle.loads(pickle.dumps(plan, protocol=4))):
        with pytest.raises(dataclasses.FrozenInstanceError):
            one.layout = None
        for array in (one.to_make, one.findings.diff.is_kept, one.findings.diff.rows_to_copy):
            with pytest.raises(ValueError, match="read-only"):
                array[0] = 0


def test_slices_of_a_plan_are_the_shards_of_the_build(photos, out):
    plan, listing, _ = planned(photos, out, {"shard_samples": 5})
    parts = [{job.key for job in listed_jobs(plan, listing, plan.to_make[at : at + 5])} for at in (0, 5, 10)]
    build(photos, out, shard_samples=5)
    keys = [sample["key"] for sample in stored(out).values()]
    assert parts == [set(keys[at : at + 5]) for at in (0, 5, 10)]


def test_the_numbers_of_a_dry_run_are_those_of_the_build(edited, out):
    before = tree(out)
    dry = build(edited, out, update=True, prune=True, dry_run=True)
    assert tree(out) == before
    manifest = build(edited, out, update=True, prune=True)
    assert (dry.new, dry.changed, dry.removed) == manifest.changes == (3, 2, 1)
    assert (dry.new + dry.changed + dry.unchanged, dry.shards) == (manifest.samples, manifest.shards)


def test_a_dry_run_counts_what_an_interrupted_build_has_left_to_do(photos, out):
    kill(photos, out, "shard-000002.tar", shard_samples=4)
    dry = build(photos, out, shard_samples=4, encoders=[Counting()], dry_run=True)
    build(photos, out, shard_samples=4, encoders=[encoder := Counting()])
    assert (dry.new, dry.unchanged) == (encoder.seen, 8)


def items(ids, edited=()):
    for n in ids:
        yield {"id": str(n), "image": jpeg(n), "caption": "edited" if n in edited else "", "label": f"class {n}"}


def test_what_a_stream_holds_is_found_by_the_pass_and_leaves_the_plan_as_it_was(out):
    build(items(range(6)), out)
    plan, listing, samples = planned(items(range(1, 8), edited=[2]), out, {"update": True})
    before = pickle.loads(pickle.dumps(plan))
    assert (plan.streams, plan.findings) == (("samples",), None)

    work = PlannedWork(plan, listing, samples, listing.streams)
    assert next(work.jobs()).record.path == "2"
    findings = work.finish()
    assert (findings.diff.new, findings.diff.changed, findings.diff.missing) == (2, 1, 1)
    assert len(findings.report.class_ids) == 8
    assert (plan, listing.report()) == (before, before.before_streams.report)

    dry = build(items(range(1, 8), edited=[2]), out, update=True, prune=True, dry_run=True)
    manifest = build(items(range(1, 8), edited=[2]), out, update=True, prune=True)
    assert (dry.new, dry.changed, dry.removed) == manifest.changes == (2, 1, 1)


def test_a_plan_keeps_a_few_bytes_for_each_input(out):
    count = 20_000

    class Many(Source):
        def records(self):
            return LazyRecords(count, lambda n: Record.holding(str(n), "", Content(b""), 0))

    planned(Many("warm-up"), out, {"limit": 1})
    tracemalloc.start()
    try:
        plan, *kept_alive = planned(Many("many"), out, {})
        held, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (len(plan.to_make), len(kept_alive[0])) == (count, count)
    assert held < 16 * count
    assert peak < 64 * count


def test_inputs_that_were_all_rejected_are_built_afresh_once_they_are_mended(tmp_path, out):
    names = [f"{n}.png" for n in range(4)]
    source = write(tmp_path / "in", dict.fromkeys(names, "not downloaded yet"))
    with pytest.raises(BuildError, match="4 of 4 inputs were rejected"):
        build(source, out)
    write(source, {name: picture(n) for n, name in enumerate(names)})
    assert build(source, out).members == build(source, tmp_path / "fresh").members
    assert {path: one["raw"] for path, one in stored(out).items()} == {
        path: one["raw"] for path, one in stored(tmp_path / "fresh").items()
    }
