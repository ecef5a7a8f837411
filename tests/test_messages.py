"""What the library says through `logging`, and what of it the command line shows."""

import logging
import subprocess
import sys

import pytest
from helpers import Counting, build

import shardwriter
from shardwriter.messages import counted, human_bytes


def test_the_command_line_shows_progress_and_messages_as_plain_lines(cli, photos, out):
    assert cli("build", photos, out).err.startswith("12/12 images, ")
    assert cli("build", photos, out).err == f"{out} is up to date\n"


def test_a_line_break_in_a_name_stays_text(cli, photos, tmp_path):
    out = tmp_path / "two\nlines"
    cli("build", photos, out)
    assert cli("build", photos, out).err == f"{tmp_path}/two\\nlines is up to date\n"


@pytest.mark.parametrize("how", ["flag", "config"])
def test_quiet_shows_nothing_and_ends_with_its_command(cli, photos, out, tmp_path, how):
    config = tmp_path / "quiet.toml"
    config.write_text("quiet = true")
    quiet = ["--quiet"] if how == "flag" else ["--config", config]
    for _ in ("built", "up to date"):
        result = cli("build", photos, out, *quiet)
        assert (result.status, result.err) == (0, "")
    logger = logging.getLogger("shardwriter")
    assert (logger.level, logger.handlers, logger.propagate) == (logging.NOTSET, [], True)


def test_from_python_messages_go_to_the_logger_and_nothing_is_printed(photos, out, caplog, capsys):
    with caplog.at_level("INFO", "shardwriter"):
        shardwriter.build(photos, out)
        shardwriter.build(photos, out)
    assert caplog.messages[0].startswith("12/12 images, ")
    assert caplog.messages[-1] == f"{out} is up to date"
    assert capsys.readouterr() == ("", "")


def test_a_program_that_sets_up_no_logging_sees_warnings_alone(photos, tmp_path):
    build(photos, tmp_path / "first", encoders=[Counting()])
    script = "import shardwriter; shardwriter.build('first', 'second', size=32)"
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert result.stderr == "Leaving out the mean of first, since the pixels or the model change\n"


def test_counts_agree_with_their_nouns():
    assert [counted(n, "sample") for n in (0, 1, 1200)] == ["0 samples", "1 sample", "1,200 samples"]
    assert [counted(n, "class is", "classes are") for n in (1, 2)] == ["1 class is", "2 classes are"]
    assert [human_bytes(n) for n in (1, 999, 1500, 2e15)] == ["1 byte", "999 bytes", "1.5 kB", "2.0 PB"]
