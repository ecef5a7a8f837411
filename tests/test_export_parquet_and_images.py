"""`export --to parquet` and `--to images`, read back by the tools that they are for."""

import json
import shutil

import numpy as np
import pytest
from helpers import build, jpeg, stored, tarred, write

import shardwriter
from shardwriter.commands.export import parquet
from shardwriter.errors import BuildError, OptionError
from shardwriter.format.npy import to_npy

IMAGE = jpeg(0, (16, 16))


def rows_of(path):
    import pyarrow.parquet

    return pyarrow.parquet.read_table(path).to_pylist()


def test_duckdb_pandas_and_faiss_read_the_features(full, tmp_path):
    import duckdb
    import faiss
    import pandas

    path, samples = tmp_path / "all.parquet", stored(full)
    assert "Left out, unless --fields names them: image" in shardwriter.export(full, path, to="parquet")
    frame = pandas.read_parquet(path)
    for row in frame.itertuples():
        sample = samples[row.source]
        assert (row.key, list(row.captions), row.width) == (sample["key"], sample["captions"], sample["width"])
        assert np.array_equal(row.clip_image, sample["clip_image"])
        assert np.array_equal(row.clip_text.reshape(row.clip_text_shape), sample["clip_text"])
        assert np.array_equal(row.latent.reshape(row.latent_shape), sample["latent"])

    vectors = np.stack(frame["clip_image"])
    assert (vectors.dtype, vectors.shape) == (np.float32, (45, 16))
    search = faiss.IndexFlatL2(16)
    search.add(vectors)
    assert search.search(vectors, 1)[1].ravel().tolist() == list(range(45))
    query = "select key from read_parquet(?) order by list_distance(clip_image, ?::float[]) limit 1"
    assert duckdb.execute(query, [str(path), vectors[7].tolist()]).fetchall() == [(frame["key"][7],)]


def test_a_filter_and_fields_choose_rows_and_columns_in_bounded_groups(full, tmp_path, monkeypatch):
    import pyarrow as pa
    import pyarrow.parquet as pq

    monkeypatch.setattr(parquet, "_GROUP_BYTES", 10_000)
    shardwriter.export(
        full, tmp_path / "some", to="parquet", where="caption_count > 1", fields="source,clip_image,image"
    )
    file = pq.ParquetFile(tmp_path / "some/samples.parquet")
    assert file.schema_arrow.names == ["key", "source", "clip_image", "image"]
    assert file.schema_arrow.field("clip_image").type == pa.list_(pa.float32(), 16)
    assert file.num_row_groups > 3
    expected = {source: one["raw"]["png"] for source, one in stored(full).items() if one["caption_count"] > 1}
    assert {row["source"]: row["image"] for row in file.read().to_pylist()} == expected


def test_metadata_keeps_its_values_whatever_their_types(out, tmp_path):
    records = [
        {"n": 1, "x": 1, "id": 2**60, "mixed": 1, "tags": [], "width": "wide", "Source": "a", "name": "\udcff"},
        {"n": 2, "x": 0.5, "id": 1, "mixed": "one", "tags": ["a"], "deep": {"a": [1]}, "ok": True},
    ]
    shards = {f"{n}.tar": tarred({"a.jpg": IMAGE, "a.json": json.dumps(one)}) for n, one in enumerate(records)}
    shardwriter.index(write(out, shards))
    shardwriter.export(out, tmp_path / "a.parquet", to="parquet")
    rows = rows_of(tmp_path / "a.parquet")
    expected = {
        "n": [1, 2],
        "x": [1.0, 0.5],
        "id": [2**60, 1],
        "mixed": ["1", '"one"'],
        "tags": [[], ["a"]],
        "deep": [None, '{"a": [1]}'],
        "ok": [None, True],
        "width": [16, 16],
        "metadata_width": ["wide", None],
        "metadata_Source": ["a", None],
        "name": ["\\udcff", None],
    }
    assert repr({name: [row[name] for row in rows] for name in expected}) == repr(expected)


def test_an_array_that_some_samples_lack_is_null_there(out, tmp_path):
    shards = {"0.tar": tarred({"a.jpg": IMAGE}), "1.tar": tarred({"a.jpg": IMAGE, "a.v.npy": to_npy(np.arange(3))})}
    shardwriter.index(write(out, shards))
    shardwriter.export(out, tmp_path / "a.parquet", to="parquet")
    assert [row["v"] for row in rows_of(tmp_path / "a.parquet")] == [None, [0, 1, 2]]


def test_where_a_photo_was_taken_is_exported_only_by_name(out, tmp_path):
    record = {"url": "u", "exif": "secret", "camera": {"GPSLatitude": "secret", "make": "m"}}
    shardwriter.index(write(out, {"0.tar": tarred({"a.jpg": IMAGE, "a.json": json.dumps(record)})}))
    shardwriter.export(out, tmp_path / "a.parquet", to="parquet")
    shardwriter.export(out, tmp_path / "files", to="images")
    for text in (str(rows_of(tmp_path / "a.parquet")), (tmp_path / "files/000000_a.json").read_text()):
        assert "make" in text
        assert "secret" not in text
    shardwriter.export(out, tmp_path / "b.parquet", to="parquet", fields="exif")
    assert rows_of(tmp_path / "b.parquet") == [{"key": "0/a", "exif": "secret"}]


def test_a_build_reads_exported_images_back(out, tmp_path):
    captions = [[], ["one"], ["one", "two"], ["a line\nand another"], ["a\n\nparagraph"], ["é {x}"]]
    items = [
        {"id": f"../../{n}/\x1b.x", "image": jpeg(n), "caption": some, "label": "ab"[n % 2]}
        | {"metadata": {"n": n, "prompt": "no caption", "lat": 1.5}}
        for n, some in enumerate(captions)
    ]
    build(items, out)
    assert "in the .json file alone" in shardwriter.export(out, tmp_path / "files", to="images")
    assert all(path.is_file() and path.name.isprintable() for path in (tmp_path / "files").iterdir())
    build(tmp_path / "files", tmp_path / "again")

    def content(folder):
        listed = shardwriter.ls(folder, fields="key,captions,label_name,n,prompt")
        images = {one["key"]: one["raw"]["jpg"] for one in stored(folder).values()}
        return {images[one.pop("key")]: one for one in listed}

    assert content(tmp_path / "again") == content(out)


def test_plain_captions_need_no_json(photos, out, tmp_path):
    build(photos, out)
    shardwriter.export(out, tmp_path / "files", to="images", where="source == '003.jpg'")
    assert sorted(path.name for path in (tmp_path / "files").iterdir()) == ["000000_003.jpg", "000000_003.txt"]
    assert (tmp_path / "files/000000_003.txt").read_text() == "photo 3"


def test_every_layout_takes_a_filter(out, tmp_path):
    build([{"image": jpeg(n, (16 + n % 2, 16)), "caption": f"photo {n}"} for n in range(6)], out)
    for layout in ("parquet", "images", "stylegan", "kohya"):
        assert "Wrote 3 samples" in shardwriter.export(out, tmp_path / layout, to=layout, where="width == 16")


@pytest.mark.parametrize(
    ("options", "told"),
    [
        ({"to": "parquet", "where": "width > 999"}, "leaves no sample"),
        ({"to": "parquet", "fields": "clip_imag"}, "did you mean 'clip_image'"),
        ({"to": "images", "fields": "width"}, "no place for width"),
        ({"to": "kohya", "fields": "caption"}, "fixed layout"),
    ],
)
def test_a_wrong_export_writes_nothing(full, out, options, told):
    with pytest.raises(OptionError, match=told):
        shardwriter.export(full, out, **options)
    assert not out.exists()


def test_a_file_is_never_overwritten(full, tmp_path):
    write(tmp_path, {"mine.parquet": "mine"})
    with pytest.raises(BuildError, match="exists"):
        shardwriter.export(full, tmp_path / "mine.parquet", to="parquet")
    assert (tmp_path / "mine.parquet").read_text() == "mine"


def test_add_takes_back_what_duckdb_pandas_and_faiss_make_of_an_export(full, tmp_path):
    import duckdb
    import faiss
    import pandas

    dataset, path = shutil.copytree(full, tmp_path / "dataset"), str(tmp_path / "all.parquet")
    shardwriter.export(dataset, path, to="parquet", fields="source,caption,clip_image")
    frame = pandas.read_parquet(path)
    vectors = np.stack(frame["clip_image"])
    search = faiss.IndexFlatL2(vectors.shape[1])
    search.add(vectors)
    distances, neighbours = search.search(vectors, 2)
    answer = frame[["key"]].assign(distance=distances[:, 1], nearest=frame["key"].to_numpy()[neighbours[:, 1]])
    answer.to_parquet(tmp_path / "faiss.parquet")
    lengths = duckdb.read_parquet(path).project("source, length(caption) as letters")
    lengths.write_parquet(str(tmp_path / "duckdb.parquet"))

    shardwriter.add(dataset, table=tmp_path / "faiss.parquet", on="key", quiet=True)
    shardwriter.add(dataset, table=tmp_path / "duckdb.parquet", on="source", quiet=True)
    listed = pandas.DataFrame(shardwriter.ls(dataset, fields="key,distance,nearest,letters"))
    assert listed[["key", "nearest"]].equals(answer[["key", "nearest"]])
    np.testing.assert_allclose(listed["distance"], answer["distance"], rtol=1e-6)
    assert listed["letters"].tolist() == [len(caption) for caption in frame["caption"]]
    assert len(list(shardwriter.ls(dataset, where="letters == 7"))) == 10


def test_pandas_keeps_every_digit_of_long_ids_that_some_samples_lack(tmp_path):
    import pandas

    samples = [{"image": jpeg(0), "post": 2**62 + 1, "n": 0}, {"image": jpeg(1), "n": 1}]
    build(samples, tmp_path / "out", size=32)
    shardwriter.export(tmp_path / "out", tmp_path / "a.parquet", to="parquet")
    frame = pandas.read_parquet(tmp_path / "a.parquet")
    assert [int(post) for post in frame["post"].dropna()] == [2**62 + 1]
