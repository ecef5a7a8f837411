"""The main job with an S3 server on loopback at either end."""

import sys

from helpers import build, plain, tree
from servers import S3_KEY, S3_SECRET

from shardwriter.loaders import Dataset, Loader


def test_s3_at_both_ends_gives_the_local_result(cli, s3, photos, out, tiny_vae, tiny_clip):
    options = ["--buckets", 64, "--bucket-step", 16, "--vae", tiny_vae, "--clip", tiny_clip, "--shard-samples", 5]
    s3.fs.put(str(photos), f"{s3.url}/photos", recursive=True)
    s3.fs.pipe(f"{s3.url}/photos-other/x.jpg", b"not in the folder")
    assert cli("build", photos, out, *options).status == 0
    assert cli("build", f"{s3.url}/photos/", f"{s3.url}/out", *options).status == 0
    for name, data in tree(out).items():
        assert "ledger" in name or s3.fs.cat(f"{s3.url}/out/{name}") == data
    assert plain(Loader(f"{s3.url}/out", 4)) == plain(Loader(out, 4))
    assert plain([Dataset(f"{s3.url}/out")[3]]) == plain([Dataset(out)[3]])
    assert "12 samples" in cli("info", f"{s3.url}/out").out
    assert "up to date" in cli("build", f"{s3.url}/photos", f"{s3.url}/out", *options).err


def test_refusals_on_s3(cli, s3, photos):
    s3.fs.pipe(f"{s3.url}/taken/report.pdf", b"mine")
    assert "did not write" in cli("build", photos, f"{s3.url}/taken").err
    assert "no images" in cli("build", f"{s3.url}/nothing", f"{s3.url}/out").err
    assert "no dataset" in cli("info", f"{s3.url}/nothing").err
    result = cli("build", photos, "s3://no-such-bucket/out")
    assert (result.status, result.err.count("\n")) == (1, 1)
    assert "no-such-bucket" in result.err


def test_credentials_are_not_stored(s3, photos):
    build(photos, f"{s3.url}/out", storage_options={"key": S3_KEY, "secret": S3_SECRET})
    assert not any(S3_SECRET.encode() in data for data in s3.fs.cat(s3.fs.find(f"{s3.url}/out")).values())


def test_a_missing_back_end_gives_its_install_line(cli, photos, monkeypatch):
    from fsspec.registry import _registry

    monkeypatch.delitem(_registry, "s3", raising=False)
    monkeypatch.setitem(sys.modules, "s3fs", None)
    assert 'pip install "shardwriter[s3]"' in cli("build", photos, "s3://bucket/out").err
