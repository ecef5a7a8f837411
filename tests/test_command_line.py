import pytest
from helpers import jpeg, tarred, write, zipped

from shardwriter.errors import OptionError
from shardwriter.loaders import Loader
from shardwriter.options import BuildOptions

SOURCE_TYPES = BuildOptions.declarations()["source_type"].metavar.split("|")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--buckets 512 --buckets 1024", "--buckets takes one value and was given two, 512 and 1024"),
        ("--vae a --vae b", "--vae takes one value"),
        ("--update --no-update", "pass --update or --no-update, not both"),
    ],
)
def test_a_flag_given_twice_is_refused(cli, photos, out, flags, message):
    result = cli("build", photos, out, *flags.split())
    assert (result.status, message in result.err, out.exists()) == (2, True, False)


def test_flags_that_add_up_or_agree_may_repeat(cli, photos, out):
    result = cli("build", photos, "--size", 32, out, "--size", 32, "--exclude", "000", "--exclude", "001")
    assert "10 samples" in result.out


def test_two_storage_options_are_refused_without_showing_them(cli, out):
    result = cli("info", out, "--storage-options", '{"secret": "one"}', "--storage-options", '{"secret": "two"}')
    assert (result.status, "secret" in result.err) == (2, False)


@pytest.mark.parametrize("source_type", SOURCE_TYPES)
def test_any_source_type_on_any_source_builds_or_says_why_not(cli, tmp_path, source_type):
    contents = {"a.jpg": jpeg(0), "a.txt": "a"}
    write(tmp_path, {"f/a.jpg": jpeg(0), "z/a.zip": zipped(contents), "t/a.tar": tarred(contents), "c.csv": "a,b"})
    cli("build", tmp_path / "f", tmp_path / "ours")
    for number, source in enumerate(["f", "f/a.jpg", "z", "z/a.zip", "t", "t/a.tar", "c.csv", "ours"]):
        result = cli("build", tmp_path / source, tmp_path / f"out{number}", "--source-type", source_type)
        assert "1 sample in" in result.out or result.err.splitlines()[-1].startswith("shardwriter: error: ")


def test_a_list_of_buckets_in_a_config_is_refused(cli, photos, tmp_path, out):
    config = write(tmp_path, {"run.toml": "buckets = [64, 128]\nbucket-step = 16"}) / "run.toml"
    assert "one area, such as 512" in cli("build", photos, out, "--config", config).err
    write(tmp_path, {"run.toml": 'buckets = "64x128"\nbucket-step = 16'})
    for flags in ([], ["--update"]):
        assert cli("build", photos, out, "--config", config, *flags).status == 0
    assert cli("build", photos, out, "--update").status == 0
    with pytest.raises(OptionError, match="one area"):
        Loader(out, buckets=[64, 128])
