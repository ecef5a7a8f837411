"""`add --table`: which samples a row is about, what is stored, and what is refused."""

import io
import json
import tracemalloc
import unicodedata

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import Counting, build, jpeg, photo_folder, tarred, tree, write

import shardwriter
from shardwriter.building.joining import read, spill
from shardwriter.errors import OptionError
from shardwriter.format import key_hashes
from shardwriter.format.dataset import StoredDataset
from shardwriter.loaders import Dataset, Loader
from shardwriter.storage.local import LocalStore

BIG = 2**63 - 10  # Its neighbours are the same as floats.
CODES = ["007", "7", "1.0", "1", "café", "a,b"]


def values(dataset, name, by="source"):
    opened = StoredDataset.open(dataset)
    shards = [opened.values(shard, [by, name]) for shard in range(opened.manifest.shards)]
    return {id: value for shard in shards for id, value in zip(shard[by], shard[name]) if value is not None}


def parquet(**columns):
    file = io.BytesIO()
    pq.write_table(pa.table(columns), file)
    return file.getvalue()


@pytest.fixture
def dataset(tmp_path, out):
    """Six samples in three shards, at sub/0.jpg to sub/5.jpg."""
    rows = [
        {"file_name": f"sub/{n}.jpg", "caption": f"photo {n}", "n": n, "big": BIG + n, "code": code, "even": n % 2 == 0}
        for n, code in enumerate(CODES)
    ]
    files = {row["file_name"]: jpeg(row["n"]) for row in rows}
    source = write(tmp_path / "photos", files | {"metadata.jsonl": "\n".join(map(json.dumps, rows))})
    build(source, out, size=16, shard_samples=2, labels="none")
    return out


@pytest.fixture
def join(tmp_path, dataset):
    def run(content, on="source", **options):
        write(tmp_path, {"table": content})
        return shardwriter.add(dataset, table=tmp_path / "table", on=on, quiet=True, **options)

    return run


ROWS = [{"source": "sub/0.jpg", "score": 0.5}, {"source": "sub/3.jpg", "score": 1200.25}]
SAME_TABLES = {
    "csv": "source,score\nsub/0.jpg,0.5\nsub/3.jpg,1200.25\n",
    "tsv": "source\tscore\rsub/0.jpg\t0.5\rsub/3.jpg\t1200.25",
    "spreadsheet": "My scores;\r\n;\r\nSource;score\r\nsub\\0.jpg;0,5\r\n./sub/3.jpg;1.200,25\r\n;\r\n".encode(
        "utf-16"
    ),
    "pandas": ",Unnamed: 0,file_name,score\n0,5,sub/0.jpg,0.5\n1,6,sub/3.jpg,1200.25\n2,7,sub/4.jpg,NaN\n",
    "json": json.dumps(ROWS, indent=1),
    "json lines": "\ufeff" + "\n\n".join(map(json.dumps, ROWS)),
    "jq": "\n".join(json.dumps(row, indent=1) for row in ROWS),
    "under a key": json.dumps({"info": "scores", "data": ROWS}),
    "by id": json.dumps({row["source"]: {"score": row["score"]} for row in ROWS}),
    "by row number": json.dumps(dict(enumerate(ROWS))),
    "lists": json.dumps({name: [row[name] for row in ROWS] for name in ROWS[0]}),
    "pandas json": json.dumps({name: {at: row[name] for at, row in enumerate(ROWS)} for name in ROWS[0]}),
    "pandas split": json.dumps({"columns": list(ROWS[0]), "index": [0, 1], "data": [[*row.values()] for row in ROWS]}),
    "parquet": parquet(source=["sub/0.jpg", "sub/3.jpg"], score=[0.5, 1200.25], __index_level_0__=[4, 9]),
}


@pytest.mark.parametrize("kind", SAME_TABLES)
def test_every_way_to_save_a_table_gives_the_same_field(join, dataset, kind):
    before = shardwriter.info(dataset).fields
    assert join(SAME_TABLES[kind]).manifest.fields == [*before, "score"]
    assert values(dataset, "score") == {"sub/0.jpg": 0.5, "sub/3.jpg": 1200.25}


@pytest.mark.parametrize(
    ("on", "table", "matched"),
    [
        ("code", "code,x\n007,1\n07,2\n", {0: 1}),
        ("code", "code,x\n1.0,1\n7,2\n", {2: 1, 1: 2}),
        ("code", parquet(code=[7, 1], x=[1, 2]), {1: 1, 3: 2}),
        ("code", unicodedata.normalize("NFD", 'code,x\ncafé,1\n"a,b",2\n'), {4: 1, 5: 2}),
        ("n", "n,x\n1.0,1\n2,2\n003,3\n4.5,4\n", {1: 1, 2: 2}),
        ("n", parquet(n=[1.0, None, 5.0], x=[1, 2, 3]), {1: 1, 5: 3}),
        ("big", f"big,x\n{BIG + 1},1\n{BIG - 1},2\n", {1: 1}),
        ("big", parquet(big=pa.array([BIG + 2], pa.uint64()), x=[1]), {2: 1}),
        ("even", "even,x\ntrue,1\n", {0: 1, 2: 1, 4: 1}),
        ("n=image_id", "image_id,x\n3,1\n", {3: 1}),
    ],
)
def test_ids_match_rightly_or_not_at_all(join, dataset, on, table, matched):
    join(table, on)
    assert values(dataset, "x", by="n") == matched


def test_types_follow_from_the_cells(join, dataset, caplog):
    join("n,whole,real,flag,zip,odd\n0,1,1,TRUE,01234,1\n1,N/A,2.5,false,5,oops\n", "n")
    found = {name: values(dataset, name, by="n") for name in ("whole", "real", "flag", "zip", "odd")}
    assert {name: [repr(by_n.get(n)) for n in (0, 1)] for name, by_n in found.items()} == {
        "whole": ["1", "None"],
        "real": ["1.0", "2.5"],
        "flag": ["True", "False"],
        "zip": ["'01234'", "'5'"],
        "odd": ["'1'", "'oops'"],
    }
    assert "odd is stored as text" in caplog.text and "'oops'" in caplog.text


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        ("source,x\n0.jpg,1\n", {}, r"no row of .* its first has '0.jpg' where the dataset's source looks like 'sub/"),
        ("source,x\nsub/1.jpg,1\n./sub/1.jpg,2\n", {}, "several rows for 'sub/1.jpg'"),
        ("id,x\n1,1\n", {}, "no column 'source'.*--on FIELD=COLUMN"),
        ("url,x\n1,1\n", {"on": "url"}, "there is no field 'url'"),
        (parquet(big=[float(BIG)], x=[1]), {"on": "big"}, "lost its last digits"),
        ("source,x,width,clip_image\nsub/1.jpg,1,2,3\n", {}, r"\(width, clip_image\): rename them.*--fields x$"),
        ("source,x\nsub/1.jpg,1\n", {"fields": "y"}, "no column 'y'"),
        ("source,n\nsub/1.jpg,one\n", {}, "n holds numbers, and .* has 'one'"),
        ('source,x\nsub/1.jpg,"1,200"\n', {}, "decimal comma or a thousands separator"),
        ("source,x\nsub/1.jpg,1\n", {"replace_captions": True}, "--caption-column with one of x"),
        ("source,x\nsub/1.jpg,\n", {}, "nothing to add"),
        ("source,x\n", {}, "has no rows"),
        ("source,x\nsub/1.jpg,1,2\n", {}, "line 2 .* has 3 cells"),
        ("source,x\nsub/1.jpg,é\n".encode("latin-1"), {}, "--caption-encoding"),
        ('{"source": "sub/1.jpg", "x": 1}\n{"source": \n', {}, "line 2 .* not valid JSON"),
        ('{"source": "sub/1.jpg", "caption": 5}', {}, "the caption of 'sub/1.jpg'"),
        (parquet(source=["sub/1.jpg"], x=[b"\xff"]), {}, "the x of 'sub/1.jpg'.*--fields"),
        (parquet(source=["sub/1.jpg"], x=[1])[:-9], {}, "is damaged"),
    ],
)
def test_a_refused_table_changes_nothing(join, dataset, table, options, message):
    before = tree(dataset)
    with pytest.raises(OptionError, match=message):
        join(table, **options)
    assert tree(dataset) == before


def test_the_advice_of_the_errors_works(join, dataset):
    join("source,x,width\nsub/1.jpg,é,2\n".encode("latin-1"), fields="x", caption_encoding="latin-1")
    join("source,x\nsub/1.jpg,new\n", replace_captions=True, caption_column="x")
    assert (values(dataset, "x"), values(dataset, "captions")["sub/1.jpg"]) == ({"sub/1.jpg": "é"}, ["new"])


def test_a_table_for_some_samples_changes_only_those(join, dataset, cli, tmp_path):
    everyone = "n,score\n" + "".join(f"{n},{n}\n" for n in range(6))
    join(everyone, "n")
    before = tree(dataset)
    join(everyone, "n")
    assert tree(dataset) == before

    write(tmp_path, {"few.csv": "n,score\n2,0.5\n3,\n77,1\n78,1\n"})
    result = cli("add", dataset, "--table", tmp_path / "few.csv", "--on", "n")
    assert "2 rows of" in result.err and "matched no sample, such as that of '77'" in result.err
    assert values(dataset, "score", by="n") == {0: 0, 1: 1, 2: 0.5, 3: 3, 4: 4, 5: 5}
    assert len([name for name in tree(dataset).keys() - before.keys() if name.endswith(".values")]) == 1
    assert [sample["score"] for sample in Dataset(dataset, fields=["score"], where="0 < score < 1")] == [0.5]
    (batch,) = Loader(dataset, batch_size=6, fields=["score"])  # Some of its parts still hold whole numbers.
    assert sorted(batch["score"].tolist()) == [0, 0.5, 1, 3, 4, 5]
    assert shardwriter.verify(dataset)


def test_a_column_overrides_metadata_and_keeps_its_type(join, dataset):
    join("n,code\n0,12\n", "n")
    assert values(dataset, "code", by="n") == dict(enumerate(["12", *CODES[1:]]))


def test_captions_are_added_or_replaced_and_their_features_follow(photos, out, tmp_path):
    lengths = Counting("lengths", reads="captions")
    build(photos, out, size=16, shard_samples=4, encoders=[lengths])
    table = write(tmp_path, {"new.jsonl": '{"source": "001.jpg", "caption": ["a", "photo 1", "bb"]}'}) / "new.jsonl"
    before = tree(out)
    with pytest.raises(shardwriter.ShardwriterError, match="lengths"):
        shardwriter.add(out, table=table, on="source")
    assert tree(out) == before

    for replace, expected in ((False, ["photo 1", "a", "bb"]), (True, ["a", "photo 1", "bb"])):
        lengths.seen = 0
        for _ in range(2):
            shardwriter.add(out, table=table, on="source", replace_captions=replace, encoders=[lengths], quiet=True)
        assert lengths.seen <= 3  # the one sample, and the empty caption for each of the two commands
        assert values(out, "captions") == {f"{n:03d}.jpg": expected if n == 1 else [f"photo {n}"] for n in range(12)}
        for sample in Dataset(out, fields=["caption", "lengths"]):
            assert float(sample["lengths"][0]) == len(sample["caption"])
    assert shardwriter.info(out).dataset_version == 3


@pytest.mark.parametrize(
    ("built", "updated"), [({}, {"size": 24}), ({}, {"image_format": "png"}), ({"image_format": "none"}, {})]
)
def test_values_follow_renamed_and_swapped_files_whatever_is_stored_of_them(tmp_path, out, built, updated):
    source = write(tmp_path / "photos", {f"{n}.jpg": jpeg(n) for n in range(4)})
    build(source, out, size=16, shard_samples=2, encoders=[Counting()], **built)
    write(tmp_path, {"table": "source,n,caption\n" + "".join(f"{n}.jpg,{n},photo {n}\n" for n in range(4))})
    shardwriter.add(out, table=tmp_path / "table", on="source", replace_captions=True)

    (source / "0.jpg").rename(source / "renamed.jpg")
    write(source, {"1.jpg": jpeg(2), "2.jpg": jpeg(1)})
    build(source, out, update=True, encoders=[Counting()], **updated)
    expected = {"renamed.jpg": 0, "2.jpg": 1, "1.jpg": 2, "3.jpg": 3}
    assert values(out, "n") == expected
    assert values(out, "captions") == {path: [f"photo {n}"] for path, n in expected.items()}


def test_copies_of_a_file_keep_their_own_values_when_their_folder_is_renamed(tmp_path, out):
    source = write(tmp_path / "photos", {f"old/{n}.jpg": jpeg(n % 2) for n in range(6)})
    build(source, out, size=16, shard_samples=2, labels="none")
    write(tmp_path, {"table": "source,n\n" + "".join(f"old/{n}.jpg,{n}\n" for n in range(6))})
    shardwriter.add(out, table=tmp_path / "table", on="source")
    (source / "old").rename(source / "new")
    build(source, out, update=True)
    assert values(out, "n") == {f"new/{n}.jpg": n for n in range(6)}


@pytest.mark.parametrize("indexed", [False, True])
def test_a_row_that_now_holds_another_sample_does_not_inherit_values(tmp_path, out, indexed):
    def save(images, ids, **options):
        if not indexed:
            write(tmp_path, {"a.parquet": parquet(image=list(map(jpeg, images)), uid=ids)})
            return build(tmp_path / "a.parquet", out, size=16, **options)
        members = {}
        for row, (image, uid) in enumerate(zip(images, ids)):
            members |= {f"{row}.jpg": jpeg(image), f"{row}.json": json.dumps({"uid": uid})}
        return shardwriter.index(write(out, {"0.tar": tarred(members)}), **options)

    save([0, 1, 2], [0, 1, 2])
    write(tmp_path, {"table": "uid,n\n0,0\n1,1\n2,2\n"})
    shardwriter.add(out, table=tmp_path / "table", on="uid")
    save([7, 8, 2], [7, 1, 9], update=True)  # another sample, an edited image, and a corrected id
    assert values(out, "n", by="uid") == {1: 1, 9: 2}


def test_a_column_of_tiny_probabilities_holds_numbers(join, dataset):
    join("source,p\nsub/0.jpg,1.5e-120\nsub/1.jpg,0.5\n")
    assert values(dataset, "p") == {"sub/0.jpg": 1.5e-120, "sub/1.jpg": 0.5}


def test_an_id_that_fits_several_samples_is_refused(tmp_path):
    shards = write(tmp_path / "shards", {f"{n}.tar": tarred({"a.jpg": jpeg(n), f"b{n}.jpg": jpeg(5)}) for n in (0, 1)})
    shardwriter.index(shards)
    write(tmp_path, {"vague.csv": "key,x\na,1\n", "clear.csv": "key,x\n1/a,1\nb0,2\n"})
    with pytest.raises(OptionError, match=r"'a' in .* is the key of several samples"):
        shardwriter.add(shards, table=tmp_path / "vague.csv", on="key")
    shardwriter.add(shards, table=tmp_path / "clear.csv", on="key")
    assert values(shards, "x") == {"1/a": 1, "0/b0": 2}


def test_many_files_batches_and_groups_in_a_bucket(dataset, s3, monkeypatch):
    monkeypatch.setattr(read, "BATCH_ROWS", 2)
    monkeypatch.setattr(spill, "GROUP_SAMPLES", 3)
    monkeypatch.setattr(spill, "_MEMORY_BYTES", 1)
    s3.fs.pipe(f"{s3.url}/t/0.parquet", parquet(n=[5, 0, 3], x=[50, 0, 30]))
    s3.fs.pipe(f"{s3.url}/t/1.parquet", parquet(n=[1, 4], x=[10, 40], tags=[["a"], None]))
    s3.fs.pipe(f"{s3.url}/t/_SUCCESS", b"")
    for table in ("t", "t/*.parquet"):
        assert shardwriter.add(dataset, table=f"{s3.url}/{table}", on="n").manifest.dataset_version == 2
    assert values(dataset, "x", by="n") == {0: 0, 1: 10, 3: 30, 4: 40, 5: 50}
    assert values(dataset, "tags", by="n") == {1: ["a"]}

    s3.fs.pipe(f"{s3.url}/t/2.parquet", parquet(n=[0], x=[1]))
    with pytest.raises(OptionError, match="several rows for '0'"):
        shardwriter.add(dataset, table=f"{s3.url}/t", on="n")


def test_memory_does_not_grow_with_the_table(dataset, tmp_path, monkeypatch):
    monkeypatch.setattr(read, "BATCH_ROWS", 500)
    monkeypatch.setattr(read, "_CHUNK_BYTES", 1 << 14)
    peaks = []
    for rows in (10, 10_000, 40_000):  # The first pays for the imports.
        write(tmp_path, {"t.csv": "n,x\n" + "".join(f"{n},{rows + n / 7}\n" for n in range(rows))})
        tracemalloc.start()
        shardwriter.add(dataset, table=tmp_path / "t.csv", on="n")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert (peaks[2] - peaks[1]) / 30_000 < 20  # bytes a row, and one Python string alone takes over 50
    assert np.isclose(values(dataset, "x", by="n")[5], 40_000 + 5 / 7)


def test_long_whole_numbers_are_not_replaced_by_rounded_ones(dataset, tmp_path):
    exact = [2**62 + n for n in range(6)]
    pq.write_table(pa.table({"n": range(6), "big": exact}), tmp_path / "exact.parquet")
    pq.write_table(pa.table({"n": range(6), "big": np.array(exact, float), "x": range(6)}), tmp_path / "float.parquet")
    shardwriter.add(dataset, table=tmp_path / "exact.parquet", on="n")
    with pytest.raises(OptionError, match="more digits than that can hold.*leave it out with --fields"):
        shardwriter.add(dataset, table=tmp_path / "float.parquet", on="n")
    shardwriter.add(dataset, table=tmp_path / "float.parquet", on="n", fields="x")
    assert values(dataset, "big", by="n") == dict(enumerate(exact))


@pytest.mark.parametrize("batch_rows", [1, 100])
@pytest.mark.parametrize("rows", [2, 300])
def test_a_few_keys_are_found_without_reading_the_other_shards(tmp_path, out, monkeypatch, rows, batch_rows):
    monkeypatch.setattr(read, "BATCH_ROWS", batch_rows)
    monkeypatch.setattr(key_hashes, "LEAST_SAMPLES", 1)
    build(photo_folder(tmp_path / "photos", 300), out, size=8, shard_samples=15)
    expected = {key: n for n, key in enumerate(list(values(out, "key", by="key"))[-rows:])}
    write(tmp_path, {"t.csv": "key,n\nunknown,0\n" + "".join(f"{key},{n}\n" for key, n in expected.items())})

    names, read_file = [], LocalStore._at_path
    with monkeypatch.context() as patch:
        patch.setattr(LocalStore, "_at_path", lambda *call: names.append(call[2]) or read_file(*call))
        shardwriter.add(out, table=tmp_path / "t.csv", on="key")
    assert values(out, "n", by="key") == expected
    shards_read = {name.partition(".")[0] for name in names if name.startswith("shard-")}
    assert len(shards_read) == (2 if rows == 2 else 20)  # The first shard gives an example for messages.


def test_a_dry_run_writes_nothing(join, dataset):
    before = tree(dataset)
    assert str(join(SAME_TABLES["csv"], dry_run=True)).startswith("It would add score: about ")
    assert tree(dataset) == before


def test_an_export_comes_back_with_a_new_column(dataset, tmp_path):
    shardwriter.export(dataset, tmp_path / "all.parquet", to="parquet")
    table = pq.read_table(tmp_path / "all.parquet")
    pq.write_table(table.append_column("half", pa.array(np.array(table["n"]) / 2)), tmp_path / "answer.parquet")
    shardwriter.add(dataset, table=tmp_path / "answer.parquet", on="key", fields="half")
    assert values(dataset, "half", by="n") == {n: n / 2 for n in range(6)}
