"""Sources that are opened and read without a build."""

import inspect
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import build, column, jpeg, rejects, tarred, write, zipped

from shardwriter import OptionError
from shardwriter.sources import Rejected, Source, kinds, open_source

ROOT = Path(__file__).parent.parent
FILES = {"a.jpg": jpeg(0), "a.txt": "an owl", "b.jpg": jpeg(1), "b.txt": "a fox"}
ROWS = [{"image": jpeg(0), "caption": "an owl"}, {"image": jpeg(1), "caption": "a fox"}]


@pytest.fixture
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("folder", FILES)
    write(".", {"in.zip": zipped(FILES), "in.tar": tarred(FILES)})
    for number, key in enumerate("ab"):
        shard = {name: data for name, data in FILES.items() if name.startswith(key)}
        write("shards", {f"{number}.tar": tarred(shard | {"README": "no member"})})
    pq.write_table(pa.Table.from_pylist(ROWS), "rows.parquet")
    build("folder", "ours")


@pytest.mark.parametrize(
    ("given", "kind"),
    [
        ("folder", "folder"),
        ("folder/*.jpg", "folder"),
        (Path("in.zip"), "zip"),
        ("in.tar", "tar"),
        ("shards", "WebDataset of 2 shards"),
        (["shards/0.tar", "shards/1.tar"], "WebDataset of 2 shards"),
        ("rows.parquet", "Parquet"),
        ("ours", "shardwriter dataset"),
        (ROWS, "Python iterable"),
    ],
)
def test_a_source_is_read_alone_and_alike_each_time(inputs, given, kind):
    source = open_source(given)
    notes = []
    for _ in range(2):
        contents = [record.load() for record in source.records()]
        assert sorted(list(content.captions) for content in contents) == [["a fox"], ["an owl"]]
        assert all(content.image.startswith(b"\xff\xd8") for content in contents)
        notes.append(+source.notes)
    assert (source.kind, notes[1]) == (kind, notes[0])


def test_keywords_say_how_a_source_is_read(tmp_path):
    files = {f"{split}/{name}/{split}-{name}.jpg": jpeg(0) for split in ("train", "val") for name in ("fox", "owl")}
    table = write(tmp_path, {"t.csv": "file_name,comment,score\nval-owl.jpg,hello,3"}) / "t.csv"
    source = open_source(write(tmp_path / "in", files), split="val", captions=table, caption_column="comment")
    assert (list(source.classes), source.split) == (["fox", "owl"], "val")
    _, owl = source.records()
    assert (owl.path, owl.label) == ("val/owl/val-owl.jpg", "owl")
    assert (owl.load().captions, owl.load().metadata) == (["hello"], {"score": 3})


def test_a_source_that_was_read_can_still_be_built(inputs):
    write(".", {"t.csv": "file_name,caption\na.jpg,hello\nmissing.jpg,nobody"})
    source = open_source("folder", captions="t.csv")
    assert len(source.records()) == 2
    assert build(source, "from-source").notes == build("folder", "from-path", captions="t.csv").notes
    assert column("from-source", "captions") == column("from-path", "captions")


def test_a_build_does_not_take_masks_that_it_was_not_told_of(inputs):
    source = open_source("folder", mask=write("masks", {"a.jpg": jpeg(2), "b.jpg": jpeg(3)}))
    assert source.records()[0].load().members == {"mask.bin": jpeg(2)}
    with pytest.raises(OptionError, match="was opened with mask="):
        build(source, "out", size=32)


def test_a_bad_input_raises_when_it_is_loaded():
    (record,) = open_source([{"caption": "no image"}]).records()
    with pytest.raises(Rejected, match="expected a dict with an 'image'"):
        record.load()


@pytest.mark.parametrize(
    ("given", "options", "message"),
    [
        ("missing", {}, "does not exist"),
        (["folder", "in.zip"], {}, "opens one source, and these are 2"),
        ("folder", {"where": "score > 1"}, "--where goes with a source that shardwriter built"),
        ("shards", {"captions": "t.csv"}, "--source-type tar reads its shards as plain tars"),
        ("folder", {"captions": "t.csv"}, "matches no image"),
        ("folder", {"caption_per": "word"}, "--caption-per takes one of"),
    ],
)
def test_what_a_build_refuses_is_refused_alone_too(inputs, given, options, message):
    write(".", {"t.csv": "file_name,caption\nmissing.jpg,nobody"})
    with pytest.raises(OptionError, match=message):
        open_source(given, **options)


def example_in(documented):
    """The first indented block of a docstring that starts with code."""
    return textwrap.dedent(
        re.search(r"\n\n(    (?:import|KIND).*\n(?:    .*\n|\n)+)", inspect.getdoc(documented) + "\n")[1]
    )


def test_the_example_of_a_subclass_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("photos", {"a.jpg": jpeg(0), "b.jpg": jpeg(1), "draft.jpg": jpeg(2)})
    exec(example_in(Source), {})
    assert column("scans", "caption") == {"a.jpg": "a scan", "b.jpg": "a scan"}
    assert rejects("scans")["draft.jpg"]["reason"] == "draft"


NPY_SOURCE = """
import io
import numpy as np
from shardwriter.sources.kinds import FileKind
from shardwriter.sources.source import Content, Record, Source

class NpySource(Source):
    kind = "NumPy"

    def __init__(self, name, store, files):
        super().__init__(name)
        self.store, self.files = store, files

    def records(self):
        for file in self.files:
            for number, image in enumerate(np.load(io.BytesIO(self.store.read(file.name)))):
                yield Record.holding(f"{file.name}/{number}", file.stamp, Content(image), image.size)

"""


def test_a_new_kind_of_file_is_one_module_and_one_word(tmp_path):
    package = shutil.copytree(ROOT / "shardwriter", tmp_path / "shardwriter")
    shutil.copytree(ROOT / "encoders", package / "encoders")
    (package / "sources/kinds/npy.py").write_text(NPY_SOURCE + example_in(kinds))
    options = package / "options.py"
    options.write_text(options.read_text().replace("FILE_KINDS = (", 'FILE_KINDS = ("npy", '))
    (tmp_path / "arrays").mkdir()
    np.save(tmp_path / "arrays/a.npy", np.zeros((3, 8, 8, 3), np.uint8))
    for number, arguments in enumerate([["arrays"], ["arrays/a.npy"], ["arrays", "--source-type", "npy"]]):
        command = [sys.executable, "-m", "shardwriter", "build", *arguments, f"out{number}"]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert "3 samples" in result.stdout and "arrays (NumPy)" in result.stdout, result.stderr
