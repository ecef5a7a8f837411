"""Columns as they are stored and read back. They are written here by hand, without `add`."""

import io
import tarfile
from dataclasses import replace

import numpy as np
import pytest
from helpers import build, jpeg, photo_folder, stored, tarred, tree, write

import shardwriter
from shardwriter.errors import DamagedError
from shardwriter.format.columns import CAPTIONS, Column, with_column, without_column
from shardwriter.format.dataset import StoredDataset
from shardwriter.format.fields import Kind, stored_fields
from shardwriter.format.manifest import Change
from shardwriter.format.npy import to_npy
from shardwriter.format.parts import ArraysPartWriter, find_arrays_part, part_name, write_values_part
from shardwriter.format.stored_samples import SampleReader, every_row
from shardwriter.format.versions import changing, commit

DEPTH = Column("depth", "arrays", {"depth": "array"}, {"encoder": {"fields": ["depth"], "reads": "pixels"}})


@pytest.fixture
def dataset(tmp_path):
    build(photo_folder(tmp_path / "photos", 9), tmp_path / "out", shard_samples=4)
    return StoredDataset.open(tmp_path / "out")


def numbers_of(dataset, shard):
    return [int(source.removeprefix("0/")[:3]) for source in dataset.values(shard, ["source"])["source"]]


def with_parts(dataset, column, parts):
    by_checksum = {dataset.table.index_checksum(shard): part for shard, part in parts.items()}
    manifest, files = with_column(dataset.manifest, column, by_checksum)
    for name, data in files.items():
        dataset.indexes.write(name, data)
    return replace(dataset, manifest=manifest)


def with_values(dataset, name, stored_type, value_of):
    column, parts = Column(name, "values", {name: stored_type}, {}), {}
    for shard in range(dataset.manifest.shards):
        values = [value_of(number) for number in numbers_of(dataset, shard)]
        parts[shard] = write_values_part(dataset.indexes, column, {name: values})
    return with_parts(dataset, column, parts)


def with_depth(dataset):
    """Even samples get it, and they are added in reverse."""
    parts = {}
    for shard in range(dataset.manifest.shards):
        numbers = numbers_of(dataset, shard)
        name = part_name(DEPTH, dataset.table.index_checksum(shard), numbers)
        assert find_arrays_part(dataset.indexes, name) is None
        writer = ArraysPartWriter(dataset.indexes, name, dataset.index(shard), DEPTH.members)
        for position, number in reversed(list(enumerate(numbers))):
            if number % 2 == 0:
                writer.add(position, {"depth.npy": to_npy(np.full(number + 1, number))}, number)
        parts[shard] = writer.commit()
        writer.close()
        assert find_arrays_part(dataset.indexes, name) == parts[shard]
    return with_parts(dataset, DEPTH, parts)


def committed(added):
    """Its folder."""
    with changing(added.shards) as old:
        commit(old, added.manifest, {}, Change("add"))
    return added.shards.root


def samples(dataset):
    reader = SampleReader(dataset, ["depth"], described=True)
    return {int(sample.source[:3]): sample for sample in map(reader.read, every_row(dataset))}


@pytest.mark.parametrize(
    ("stored_type", "value"),
    [("number", 0.1), ("integer", 2**60 + 1), ("boolean", False), ("string", "é\n"), ("json", {"a": [1, None]})],
)
def test_values_come_back_as_they_were_written(dataset, stored_type, value):
    added = with_values(dataset, "extra", stored_type, lambda number: value if number < 5 else None)
    for number, sample in samples(added).items():
        assert sample.metadata == ({"extra": value} if number < 5 else {})
    assert added.values(0, ["extra"])["extra"] == [value if number < 5 else None for number in numbers_of(added, 0)]
    assert without_column(added.manifest, "extra") == dataset.manifest


def test_replaced_captions_override_only_their_rows(dataset):
    added = with_values(dataset, CAPTIONS, "strings", {1: ["new", "newer"], 2: []}.get)
    expected = {number: [f"photo {number}"] for number in range(9)} | {1: ["new", "newer"], 2: []}
    assert {number: sample.captions for number, sample in samples(added).items()} == expected
    for shard in range(added.manifest.shards):
        assert added.values(shard, ["captions"])["captions"] == [expected[n] for n in numbers_of(added, shard)]
    assert added.without_columns().manifest == dataset.manifest


def test_a_part_of_arrays_is_a_tar_in_the_order_of_its_shard(dataset):
    added = with_depth(dataset)
    for number, sample in samples(added).items():
        depth = sample.array("depth")
        assert depth is None if number % 2 else depth.tolist() == [number] * (number + 1)
    with tarfile.open(fileobj=io.BytesIO(added.indexes.read(added.part("depth", 0).name))) as tar:
        keys = [key for key, number in zip(added.index(0).keys(), numbers_of(added, 0)) if number % 2 == 0]
        assert tar.getnames() == [f"{key}.depth.npy" for key in keys]

    field = stored_fields(added.manifest)["depth"]
    assert (field.kind, field.column, field.encoder) == (Kind.ARRAY, "depth", "depth")
    assert without_column(added.manifest, "depth") == dataset.manifest


def test_the_files_of_columns_are_listed_and_checked(dataset, tmp_path):
    added = with_values(with_depth(dataset), "score", "number", float)
    written = {f"columns/{path.name}" for path in (tmp_path / "out/columns").iterdir()}
    assert set(added.column_files()) == written
    assert not [name for name in written if name.endswith((".tar", ".parquet"))]
    (tmp_path / "out" / added.part("score", 0).name).write_bytes(b"other bytes")
    with pytest.raises(DamagedError, match="is damaged"):
        added.values(0, ["score"])


def test_a_copy_folds_the_columns_in_and_follows_them(dataset, tmp_path):
    added = with_values(
        with_values(with_depth(dataset), "score", "integer", int), CAPTIONS, "strings", {4: ["new"]}.get
    )
    manifest = build(committed(added), tmp_path / "copy", where="score >= 2")
    copied = stored(tmp_path / "copy")
    assert (manifest.columns, manifest.encoders["depth"]["reads"]) == ({}, "pixels")
    assert manifest.rejects == {"no depth": 3}
    assert {path: (one["caption"], one["metadata"], len(one["depth"])) for path, one in copied.items()} == {
        f"00{n}.jpg": ("new" if n == 4 else f"photo {n}", {"score": n}, n + 1) for n in (2, 4, 6, 8)
    }

    changed = with_values(added, "score", "integer", lambda number: 60 if number == 6 else number)
    assert build(committed(changed), tmp_path / "copy", update=True).changes == (0, 1, 0)
    assert stored(tmp_path / "copy")["006.jpg"]["metadata"] == {"score": 60}


def test_exports_and_the_preview_see_the_columns(dataset, tmp_path):
    import pyarrow.parquet

    added = with_values(with_depth(dataset), "score", "number", float)
    folder = committed(with_values(added, CAPTIONS, "strings", {4: ["a {new} one", "another"]}.get))

    shardwriter.export(folder, tmp_path / "a.parquet", to="parquet", where="3 <= score <= 4")
    rows = pyarrow.parquet.read_table(tmp_path / "a.parquet").to_pylist()
    assert {row["score"]: (row["caption"], row["caption_count"], row["depth"]) for row in rows} == {
        3: ("photo 3", 1, None),
        4: ("a {new} one", 2, [4] * 5),
    }

    summary = shardwriter.export(folder, tmp_path / "kohya", to="kohya", where="'new' in caption")
    assert (tmp_path / "kohya/000000_004.txt").read_text() == "a {{new}} one\nanother"
    assert "1  depth" in summary
    assert "enable_wildcard" in (tmp_path / "kohya/dataset.toml").read_text()

    shardwriter.preview(folder, tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "a {new} one" in page
    assert "photo 4" not in page


def test_added_features_serve_as_those_of_a_build_do(photos, tmp_path, tiny_vae, tiny_clip):
    models = {"vae": tiny_vae, "clip": tiny_clip, "flip": True, "precision": "fp32", "quiet": True}
    plain = {"size": 32, "image_format": "png", "shard_samples": 5}
    built = build(photos, tmp_path / "built", **plain, **models)
    build(photos, tmp_path / "added", **plain)
    shardwriter.add(tmp_path / "added", **models)

    copy = build(tmp_path / "added", tmp_path / "copy")
    assert (copy.encoders, sorted(copy.members)) == (built.encoders, sorted(built.members))
    expected = stored(tmp_path / "built")
    for path, sample in stored(tmp_path / "copy").items():
        for field in ("latent", "latent_flip", "clip_image", "clip_text"):
            np.testing.assert_allclose(sample[field], expected[path][field], atol=1e-2)

    for layout in ("kohya", "stylegan"):
        for name in ("added", "copy"):
            shardwriter.export(tmp_path / name, tmp_path / layout / name, to=layout, where="source == '003.jpg'")
    assert tree(tmp_path / "stylegan/added") == tree(tmp_path / "stylegan/copy")
    assert "clip_img_features" in (tmp_path / "stylegan/added/dataset.json").read_text()
    assert tree(tmp_path / "kohya/added")["000000_003.npz"] == tree(tmp_path / "kohya/copy")["000000_003.npz"]
    shardwriter.preview(tmp_path / "added", tmp_path / "page.html", latents=tiny_vae)
    assert (tmp_path / "page.html").read_text().count('"decoded":') == 4


@pytest.mark.parametrize(("size", "caches"), [(64, 1), (32, 0)])
def test_kohya_gets_added_latents_that_have_the_size_of_the_images(tmp_path, tiny_vae, size, caches):
    theirs = write(tmp_path / "theirs", {"0.tar": tarred({"a.jpg": jpeg(0, (64, 64)), "a.txt": "a"})})
    shardwriter.index(theirs)
    shardwriter.add(theirs, vae=tiny_vae, size=size, quiet=True)
    shardwriter.export(theirs, tmp_path / "kohya", to="kohya")
    assert len(list((tmp_path / "kohya").glob("*.npz"))) == caches
