"""`ls`, and the catalogs that make it and filters cheap."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet
import pytest
from added import add, img2dataset
from helpers import build, jpeg, members, tarred, tree, write

import shardwriter
from shardwriter.errors import OptionError
from shardwriter.format import catalog
from shardwriter.format.dataset import StoredDataset
from shardwriter.format.value_names import BUILT_IN, KEY_HASH
from shardwriter.format.where import Filter
from shardwriter.storage.local import LocalStore

IMAGE = jpeg(0, (16, 16))
AWKWARD = "tab\there\n\nnew line \x1b[31m \u2028 \x85 é"
ODD_METADATA = [{"width": "wide", "n": 1}, {"n": True, "huge": 10**30}, {"n": 1.0, "list": [1, {"a": None}]}, {}]


def items(count):
    return [{"id": n, "image": IMAGE, "caption": f"photo {n}", "score": n / 7} for n in range(count)]


@pytest.fixture(scope="module")
def scored(tmp_path_factory):
    build(items(400), folder := tmp_path_factory.mktemp("scored") / "out", shard_samples=200)
    return folder


def everything(folder):
    """As text, since 1, 1.0 and True are equal."""
    dataset = StoredDataset.open(folder)
    names = [*BUILT_IN, KEY_HASH, 'metadata["width"]', "n", "huge", "list", "absent"]
    return json.dumps([dataset.values(shard, names) for shard in range(dataset.manifest.shards)])


def test_ls_shows_the_key_the_source_and_the_caption(cli, scored):
    rows = [line.split("\t") for line in cli("ls", scored).out.splitlines()]
    assert [key for key, _, _ in rows] == list(members(scored))
    assert {source: caption for _, source, caption in rows} == {str(n): f"photo {n}" for n in range(400)}
    assert cli("ls", scored, "--count").out == "400\n"
    assert cli("ls", scored, "--count", "--where", "score < 1").out == "7\n"
    assert (
        cli("ls", scored, "--where", "source == '7'", "--fields", "score, label,captions").out == '1.0\t\t["photo 7"]\n'
    )
    assert list(shardwriter.ls(scored, where="score == 2", fields=["source", "width"])) == [
        {"source": "14", "width": 16}
    ]


def test_a_caption_stays_text_on_one_line(cli, out):
    build([{"image": IMAGE, "caption": AWKWARD}], out)
    assert cli("ls", out, "--fields", "caption").out == "tab\\there\\n\\nnew line \\x1b[31m \\u2028 \\x85 é\n"
    line = cli("ls", out, "--fields", "caption", "--json").out.removesuffix("\n")
    assert line.isprintable()
    assert json.loads(line) == {"caption": AWKWARD}


@pytest.mark.parametrize(
    ("fields", "told"), [("scor", "did you mean 'score'"), ("image", "is a file"), (",", "names of fields")]
)
def test_a_wrong_field_is_refused_before_anything_is_listed(scored, fields, told):
    with pytest.raises(OptionError, match=told):
        shardwriter.ls(scored, fields=fields)


def test_ls_is_quiet_on_a_closed_pipe_and_imports_no_heavy_library(scored):
    command = [sys.executable, "-X", "importtime", "-m", "shardwriter", "ls", str(scored)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        process.stdout.close()
        lines = process.stderr.read().splitlines()
    assert process.returncode == 141
    assert all(line.startswith("import time:") for line in lines)
    assert not {line.rpartition("|")[2].strip() for line in lines} & {"torch", "pyarrow"}


@pytest.mark.parametrize(("where", "name"), [("score > 5", None), (None, KEY_HASH), ("width > 5", None)])
def test_a_number_of_every_sample_costs_under_16_bytes_each(scored, monkeypatch, where, name):
    dataset, sizes = StoredDataset.open(scored), []
    for method in ("read", "read_range"):
        real = getattr(LocalStore, method)
        monkeypatch.setattr(
            LocalStore, method, lambda *given, real=real: (data := real(*given), sizes.append(len(data)))[0]
        )
    for shard in (0, 1):
        values = dataset.shard_values(shard)
        found = Filter.parse(where, dataset).mask(values) if where else values[name]
        assert len(found) == len(values["height"]) == len(values["repeats"]) == 200
    assert 0 < sum(sizes) <= 16 * 400
    assert len(sizes) <= 4


@pytest.fixture(params=["ours", "theirs"])
def odd(request, out):
    if request.param == "ours":
        build([{"image": IMAGE, "caption": AWKWARD, "metadata": one} for one in ODD_METADATA * 2], out, shard_samples=5)
        return out
    contents = {}
    for n, one in enumerate(ODD_METADATA):
        contents |= {f"{n}.jpg": IMAGE, f"{n}.txt": AWKWARD, f"{n}.json": json.dumps(one), f"{n}.cls": "ba"[n % 2]}
    shardwriter.index(write(out, {"0.tar": tarred(contents)}))
    return out


@pytest.mark.parametrize("fault", ["lost", "cut short", "a byte changed"])
def test_a_faulty_catalog_changes_no_answer_and_index_writes_it_again(odd, fault):
    expected, before = everything(odd), tree(odd)
    path = min(odd.rglob("*.catalog"))
    data = path.read_bytes()
    if fault == "lost":
        path.unlink()
    for at in range(0, len(data), 37) if fault != "lost" else ():
        changed = bytes([data[at] ^ 1]) + data[at + 1 :]
        path.write_bytes(data[:at] + (changed if fault == "a byte changed" else b""))
        assert everything(odd) == expected
    assert everything(odd) == expected
    assert bool(shardwriter.verify(odd)) == (fault == "lost")
    shardwriter.index(odd)
    assert tree(odd) == before


def test_what_does_not_fit_a_catalog_is_read_from_the_shard(out, monkeypatch):
    monkeypatch.setattr(catalog, "_MOST_METADATA_KEYS", 20)
    monkeypatch.setattr(catalog, "_RUN_ROWS", 4)
    monkeypatch.setattr(catalog, "_MOST_DESCRIBED_BYTES", 2000)
    build([{"id": n, "image": IMAGE, "caption": f"{n:300}x", f"own{n}": n} for n in range(30)], out)
    for one in shardwriter.ls(out, fields=["source", "caption", *(f"own{n}" for n in range(30))]):
        n = int(one.pop("source"))
        assert {name: value for name, value in one.items() if value is not None} == {"caption": f"{n}x", f"own{n}": n}


def test_a_catalog_follows_the_caption_column(out):
    write(out, {"0.tar": tarred({"a.jpg": IMAGE, "a.json": '{"one": "first", "two": "second"}'})})
    shardwriter.index(out, caption_column="one")
    earlier = StoredDataset.open(out)
    shardwriter.index(out, caption_column="two", update=True)
    assert [one["caption"] for one in shardwriter.ls(out)] == ["second"]
    assert earlier.values(0, ["caption"]) == {"caption": ["first"]}


def test_format_1_is_listed_with_and_without_catalogs(out):
    shutil.copytree(Path(__file__).parent / "data/format-1", out)
    expected = everything(out)
    shardwriter.index(out)
    assert len(list(out.glob("*.catalog"))) == 2
    assert everything(out) == expected


def test_a_bucket_is_listed_like_a_folder(s3, out):
    build(items(20), out, shard_samples=8)
    build(items(20), s3.url, shard_samples=8)
    expected = list(shardwriter.ls(out, where="'1' in caption"))
    assert list(shardwriter.ls(s3.url, where="'1' in caption")) == expected
    s3.fs.rm(s3.fs.glob(f"{s3.url}/*.catalog"))
    assert list(shardwriter.ls(s3.url, where="'1' in caption")) == expected


def test_a_removal_leaves_catalogs_without_the_sample(odd):
    shardwriter.remove(odd, where='metadata["width"] == "wide"')
    shardwriter.clean(odd)
    dataset = StoredDataset.open(odd)
    assert all(dataset.catalog(shard) for shard in range(dataset.manifest.shards))
    assert not [path for path in odd.rglob("*.catalog") if b"wide" in path.read_bytes()]


def test_removed_samples_do_not_come_back_from_a_shard_that_passes_for_a_plain_tar(tmp_path, out):
    contents = {"a.jpg": jpeg(0), "a.txt": "stays", "b.jpg": jpeg(1), "b.txt": "goes"}
    shardwriter.index(theirs := write(tmp_path / "theirs", {"0.tar": tarred(contents)}))
    shardwriter.remove(theirs, where="caption == 'goes'")
    with pytest.raises(OptionError, match="pass --source-type webdataset"):
        build(theirs, out)
    build(theirs, out, source_type="webdataset")
    assert [one["caption"] for one in shardwriter.ls(out)] == ["stays"]


@pytest.mark.parametrize("indexed", [False, True])
def test_an_older_version_is_listed_exported_and_shown_without_what_was_removed(cli, tmp_path, out, indexed):
    source = img2dataset(tmp_path / "theirs", shards=1)
    dataset = source if indexed else out
    assert (shardwriter.index(source) if indexed else build(source, out, size=16)).samples == 5
    table = write(tmp_path, {"new.csv": "number,caption\n1,newer\n"}) / "new.csv"
    add(dataset, table=table, on="number", replace_captions=True)
    shardwriter.remove(dataset, where="number == 3")
    captions = [f"photo {n}" for n in (0, 1, 2, 4)]

    assert sorted(cli("ls", dataset, "--version", 1, "--fields", "caption").out.splitlines()) == captions
    assert cli("ls", dataset, "--version", 2, "--count").out == "4\n"
    assert cli("ls", dataset, "--version", 1, "--count", "--where", "number > 2").out == "1\n"
    assert cli("export", dataset, tmp_path / "files", "--to", "images", "--version", 1).status == 0
    assert sorted(file.read_text().strip() for file in (tmp_path / "files").glob("*.txt")) == captions
    shardwriter.export(dataset, tmp_path / "old.parquet", to="parquet", fields=["caption", "image"], version=1)
    assert sorted(pyarrow.parquet.read_table(tmp_path / "old.parquet")["caption"].to_pylist()) == captions
    assert cli("preview", dataset, tmp_path / "old.html", "--version", 1).status == 0
    assert sorted(re.findall(r"photo \d|newer", (tmp_path / "old.html").read_text())) == captions

    assert "has no version 4: the newest is 3" in cli("ls", dataset, "--version", 4).err
    shardwriter.clean(dataset)
    assert "was deleted by `shardwriter clean`" in cli("ls", dataset, "--version", 1).err
