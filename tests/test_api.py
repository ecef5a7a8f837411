"""The functions of `shardwriter`, called from Python."""

import subprocess
import sys
import zipfile

import pytest
from helpers import jpeg, tarred, write

import shardwriter
from shardwriter.cli import make_parser


def test_every_command_is_a_function_of_the_same_name():
    for name, command in make_parser().commands.items():
        assert getattr(shardwriter, name) is command.function
    assert all(hasattr(shardwriter, name) and name in dir(shardwriter) for name in shardwriter.__all__)


def test_a_dataset_is_built_described_checked_shown_and_exported(photos, out, tmp_path, capsys):
    planned = shardwriter.build(photos, out, size=(32, 32), dry_run=True)
    assert (type(planned), planned.new, out.exists()) == (shardwriter.DryRun, 12, False)

    built = shardwriter.build(photos, out, size="32x32")
    assert isinstance(built, shardwriter.Manifest)
    assert shardwriter.info(out) == built
    assert shardwriter.verify(out) == shardwriter.Verification(samples=12, faults=[])

    shardwriter.preview(out, tmp_path / "out.html", samples=2)
    assert (tmp_path / "out.html").read_text().count("data:image/") == 2
    assert "Wrote 12 samples" in shardwriter.export(out, tmp_path / "gan.zip", to="stylegan")
    assert len(zipfile.ZipFile(tmp_path / "gan.zip").namelist()) == 13
    assert capsys.readouterr().out == ""


def test_verify_is_false_for_a_damaged_dataset_and_reports_each_fault(photos, out):
    shardwriter.build(photos, out, size=32, shard_samples=6)
    assert shardwriter.verify(out)
    for shard in out.glob("*.tar"):
        shard.unlink()
    seen = []
    result = shardwriter.verify(out, on_fault=seen.append)
    assert not result
    assert seen == result.faults == ["shard-000000.tar is missing", "shard-000001.tar is missing"]


def test_index_keeps_its_options_until_an_update_changes_them(tmp_path):
    shards = write(tmp_path / "shards", {"0.tar": tarred({"a.jpg": jpeg(0), "a.txt": "an owl"})})
    index = tmp_path / "index"
    assert "other_caption" in shardwriter.index(shards, index=index, caption_column="none").fields
    assert shardwriter.index(shards, index=index) == shardwriter.info(shards, index=index)
    assert "other_caption" in shardwriter.info(shards, index=index).fields
    assert "other_caption" not in shardwriter.index(shards, index=index, update=True, caption_column="txt").fields


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda out: shardwriter.build(out), "needs a source and a destination"),
        (lambda out: shardwriter.build(out, out, sise=32), "did you mean 'size'"),
        (
            lambda out: shardwriter.export(out, out, to="lmdb"),
            "--to takes one of parquet, images, stylegan, kohya, not 'lmdb'",
        ),
        (lambda out: shardwriter.preview(out, "a.html", samples="many"), "--samples takes a whole number"),
        (lambda out: shardwriter.index(out, workers=0), "--workers takes a whole number"),
        (lambda out: shardwriter.info(out, storage_options="{"), "--storage-options takes a JSON object"),
    ],
)
def test_a_wrong_argument_is_an_option_error(out, call, message):
    with pytest.raises(shardwriter.OptionError, match=message):
        call(out)


def test_the_functions_and_the_help_import_nothing_slow():
    script = """
import sys
from shardwriter import build, info
from shardwriter.cli import make_parser
make_parser().format_help()
print(sorted({"numpy", "PIL", "fsspec", "torch", "shardwriter.storage"} & sys.modules.keys()))
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "[]\n"
