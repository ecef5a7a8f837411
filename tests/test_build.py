"""A build from a folder, through the command line."""

import json
import os
import shutil
import subprocess
import sys
import threading
import time

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from helpers import build, encoded, photo_folder, picture, rejects, stored, tree, write

from shardwriter.building.pipeline.prepare import Preparer
from shardwriter.errors import BuildError, OptionError
from shardwriter.pacing import paced_map
from shardwriter.parallel import threads
from shardwriter.sources import Content, Record, Source


def test_summary_and_info_tell_the_same(cli, photos, out):
    write(photos, {"bad.jpg": b"junk", "001.txt": "one\n two \n", "uncaptioned.jpg": picture(99)})
    result = cli("build", photos, out, "--buckets", 64, "--bucket-step", 16, "--shard-samples", 5)
    assert result.status == 0
    for line in ("13 samples in 3 shards", "1  not an image, such as bad.jpg", "1  image without a caption"):
        assert line in result.out
    assert "1  image with several captions" in result.out
    assert "14/14 images" in result.err
    assert "\r" not in result.err
    assert cli("info", out).out == result.out

    info = json.loads(cli("info", out, "--json").out)
    samples = stored(out).values()
    sizes = [f"{sample['width']}x{sample['height']}" for sample in samples]
    assert (info["samples"], info["shards"]) == (13, 3)
    assert info["buckets"] == {size: sizes.count(size) for size in sizes}
    errors = [abs(s["width"] / s["height"] - s["original_width"] / s["original_height"]) for s in samples]
    assert f"mean aspect error {sum(errors) / 13:.4f}" in result.out
    assert {"image", "caption"} <= set(info["fields"])


@pytest.mark.parametrize("options", [[], ["--size", 32]])
def test_the_printed_python_loads_the_result(cli, photos, tmp_path, options):
    printed = cli("build", photos, tmp_path / 'it\'s "here"', *options).out.partition("Load it:\n")[2]
    scope = {}
    exec("\n".join(line.strip() for line in printed.splitlines()), scope)
    assert sum(len(batch["image"]) for batch in scope["loader"]) == 12


def test_a_terminal_gets_a_bar(photos, out):
    import pty
    import termios

    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 100))
    subprocess.run([sys.executable, "-m", "shardwriter", "build", photos, out], stderr=theirs, check=True)
    shown = os.read(ours, 10_000).decode()
    assert "100%|" in shown
    assert "images/s" in shown


def test_sidecars(tmp_path, out):
    image = encoded(picture(0))
    names = ["a.b.jpg", "a.c.jpg", "a.jpg", "a.png", "x/same.jpg", "y/same.jpg", "LOUD.JPG", "both.jpg"]
    captions = {
        "a.b.txt": "dot b",
        "a.c.caption": "dot c",
        "a.txt": "shared",
        "a.png.txt": "the png's own",
        "x/same.txt": "in x",
        "y/same.txt": "in y\r\nagain\r\n",
        "LOUD.TXT": "loud",
        "both.txt": "tags",
        "both.caption": "a sentence",
        "orphan.txt": "no image",
    }
    manifest = build(write(tmp_path / "in", dict.fromkeys(names, image) | captions), out)
    expected = ["dot b", "dot c", "shared", "the png's own", "in x", "in y|again", "loud", "tags|a sentence"]
    assert ["|".join(stored(out)[name]["captions"]) for name in names] == expected
    assert manifest.notes["caption files without an image"] == 1


def test_a_file_can_be_one_caption(photos, out):
    write(photos, {"000.txt": "first line\r\nsecond line\r\n"})
    build(photos, out, caption_per="file")
    assert stored(out)["000.jpg"]["captions"] == ["first line\nsecond line"]


def test_caption_encodings(photos, out, tmp_path):
    text = "café “noir”"
    marked = {"000": "utf-8-sig", "001": "utf-16", "002": "utf-16-be"}
    for stem, encoding in marked.items():
        write(photos, {f"{stem}.txt": (("\ufeff" if encoding.endswith("be") else "") + text + "\r\n").encode(encoding)})
    write(photos, {"003.txt": text.encode("cp1252"), "004.txt": "plain".encode("utf-16-le")})
    build(photos, out)
    assert [stored(out)[f"{stem}.jpg"]["caption"] for stem in marked] == [text] * 3
    for name in ("003", "004"):
        assert f"{name}.txt" in rejects(out)[f"{name}.jpg"]["detail"]
        assert "--caption-encoding" in rejects(out)[f"{name}.jpg"]["detail"]
    build(photos, tmp_path / "legacy", caption_encoding="cp1252")
    assert {stored(tmp_path / "legacy")[f"00{n}.jpg"]["caption"] for n in range(4)} == {text}


def test_names_litter_and_links(tmp_path, out):
    image = encoded(picture(0))
    kept = ["with space.jpg", "猫/犬.jpg", "cafe\u0301.jpg", os.fsdecode(b"latin-\xe9.jpg")]
    litter = ["._a.jpg", "__MACOSX/b.jpg", ".hidden/c.jpg", "Thumbs.db", ".DS_Store"]
    source = write(tmp_path / "in", dict.fromkeys(kept + litter, image) | {"caf\u00e9.txt": "composed"})
    write(tmp_path / "elsewhere", {"far.jpg": image})
    (source / "linked").symlink_to(tmp_path / "elsewhere")
    (source / "猫" / "loop").symlink_to(source)
    (source / "alias").symlink_to(source / "猫")
    (source / "broken.jpg").symlink_to(tmp_path / "nowhere")
    manifest = build(source, out)
    assert stored(out).keys() == {"with space.jpg", "猫/犬.jpg", "caf\u00e9.jpg", kept[3], "linked/far.jpg"}
    assert stored(out)["caf\u00e9.jpg"]["caption"] == "composed"
    assert manifest.rejects == {"unreadable": 1}


def test_the_same_inputs_give_the_same_bytes(photos, tmp_path):
    options = {"buckets": 64, "bucket_step": 16, "shard_size": "20kB"}
    assert build(photos, tmp_path / "one", workers=1, **options).shards > 1
    build(photos, tmp_path / "five", workers=5, **options)
    assert tree(tmp_path / "one") == tree(tmp_path / "five")

    # Elsewhere and with other modification times, only the ledger differs.
    build(
        shutil.copytree(photos, tmp_path / "mount" / "photos", copy_function=shutil.copy), tmp_path / "moved", **options
    )
    one, moved = ({k: v for k, v in tree(tmp_path / name).items() if "ledger" not in k} for name in ("one", "moved"))
    assert one == moved
    assert not any(str(tmp_path).encode() in data for data in tree(tmp_path / "one").values())


def test_seed_changes_the_order_and_not_the_keys(photos, tmp_path):
    orders = []
    for seed in (0, 1):
        build(photos, tmp_path / str(seed), seed=seed)
        orders.append([sample["key"] for sample in stored(tmp_path / str(seed)).values()])
    assert orders[0] != orders[1]
    assert sorted(orders[0]) == sorted(orders[1])


def test_limit_takes_the_first_by_name(photos, out):
    build(photos, out, limit=3)
    assert sorted(stored(out)) == ["000.jpg", "001.jpg", "002.jpg"]


def test_shards_come_near_their_size(tmp_path, out):
    build(photo_folder(tmp_path / "in", 200), out, size=64, shard_size="200kB")
    *whole, _ = [path.stat().st_size for path in sorted(out.glob("*.tar"))]
    assert len(whole) > 3
    assert all(180_000 < size < 220_000 for size in whole)


def test_two_sources_of_one_name_keep_all_their_samples(tmp_path, out):
    manifest = build([photo_folder(tmp_path / side / "images", 3) for side in "ab"], out)
    assert (manifest.samples, list(manifest.sources)) == (6, ["images", "images-2"])


def test_a_destination_inside_the_source_is_not_an_input(photos):
    assert build(photos, photos / "out") == build(photos, photos / "out")


def test_too_many_rejects_fail_and_publish_nothing(cli, photos, out):
    write(photos, {f"bad{n}.jpg": b"junk" for n in range(13)})
    result = cli("build", photos, out)
    assert result.status == 1
    assert "13 of 25 inputs were rejected" in result.err
    assert len(rejects(out)) == 13
    assert "not finished" in cli("info", out).err
    assert cli("build", photos, out, "--max-rejects", "60%").status == 0
    assert (len(stored(out)), len(rejects(out))) == (12, 13)


@pytest.mark.parametrize("contents", [{"notes.txt": "no images"}, {"bad.jpg": b"junk"}])
def test_a_build_of_nothing_fails(cli, tmp_path, out, contents):
    assert cli("build", write(tmp_path / "in", contents), out, "--max-rejects", 1).status == 1
    assert not (out / "manifest.json").exists()


@pytest.mark.parametrize("name", ["thesis.docx", "manifest.json", "shard-000000.tar", "deep/.secret"])
def test_someone_elses_files_are_refused_and_untouched(photos, out, name):
    write(out, {name: "mine"})
    with pytest.raises(BuildError, match="did not write"):
        build(photos, out)
    assert tree(out) == {name: b"mine"}


@pytest.mark.parametrize(
    ("options", "told"),
    [
        ("--size 0", "--size takes N or WIDTHxHEIGHT"),
        ("--size 64 --buckets 64", "not both"),
        ("--fit pad", "--fit needs --size"),
        ("--size 64 --fit squash", "one of crop, wide"),
        ("--buckets 32", "smaller than --bucket-step"),
        ("--buckets 512 --bucket-min 100", "not a multiple"),
        ("--flip", "--flip needs --vae"),
        ("--vae anything", "--vae needs --size or --buckets"),
        ("--quality 101", "from 1 to 100"),
        ("--shard-size big", "such as 256MB"),
        ("--image-format none", "nothing to train on"),
        ("--caption-encoding klingon", "text encoding"),
        ("--sise 64", "unrecognized arguments"),
        ("--size 64 --vae ./missing", "./missing"),
        ("--clip ViT-B-33:openai", "did you mean 'ViT-B-32'"),
        ("--clip ViT-B-32", "ViT-B-32:TAG"),
        ("--clip ViT-B-32:openai --device abacus", "cannot use --device abacus"),
    ],
)
def test_wrong_options_fail_in_one_line_before_any_work(cli, photos, out, options, told):
    result = cli("build", photos, out, "--quiet", *options.split())
    assert result.status == 2
    assert told in result.err
    assert result.err.count("\n") == 1
    assert not out.exists()


def test_wrong_paths(cli, photos, out):
    assert "does not exist" in cli("build", photos / "nowhere", out).err
    assert "is a file" in cli("build", photos, photos / "000.jpg").err
    assert "no dataset at" in cli("info", photos).err
    assert "Protocol not known" in cli("build", photos, "nope://x").err
    with pytest.raises(OptionError, match="did you mean 'buckets'"):
        build(photos, out, bucket=64)


def test_a_file_name_cannot_drive_the_terminal(cli, photos, out):
    write(photos, {"\x1b[2Jx\ny.jpg": b"junk"})
    assert r"\x1b[2Jx\ny.jpg" in cli("build", photos, out).out


def test_only_commands_that_need_torch_import_it(photos, out):
    code = f"""
import sys
from shardwriter.cli import main
assert main(["build", "{photos}", "{out}", "--size", "32"]) == main(["info", "{out}"]) == 0
assert not {{"torch", "open_clip", "diffusers"}} & sys.modules.keys()
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("slow_on_threads", [False, True])
def test_results_keep_their_order_whichever_way_is_faster(slow_on_threads):
    def work(task):
        if (threading.current_thread() is not threading.main_thread()) == slow_on_threads:
            time.sleep(0.001)
        return [-number for number in task]

    with threads(2) as pool:
        results = list(paced_map(work, ([n, n + 1] for n in range(0, 1000, 2)), pool, 4))
    assert results == [-number for number in range(1000)]


def test_a_sources_name_cannot_drive_the_terminal(cli, tmp_path):
    source, out = photo_folder(tmp_path / "\x1b[2Jin", 2), tmp_path / "\x1b[2Jout"
    for flags in (["--dry-run"], [], []):  # the last says that it is up to date
        result = cli("build", source, out, *flags)
        assert r"\x1b[2Jin" in result.out
        assert "\x1b" not in result.out + result.err


def test_what_limit_leaves_out_is_counted_where_that_is_known(photos, tmp_path):
    items = [{"image": picture(n)} for n in range(5)]
    counts = [
        build(source, tmp_path / str(at), limit=3).notes.get("inputs left out by --limit")
        for at, source in enumerate([photos, items, iter(items), [photos, items]])
    ]
    assert counts == [9, 2, None, 14]


@pytest.mark.parametrize("update", [False, True])
def test_a_build_that_loses_an_input_publishes_nothing(photos, out, monkeypatch, update):
    if update:
        build(photos, out, limit=2)
    prepare = Preparer.__call__

    def leaky(preparer, work):
        return [draft for draft in prepare(preparer, work) if draft.path != "007.jpg"]

    monkeypatch.setattr(Preparer, "__call__", leaky)
    with pytest.raises(BuildError, match="photos listed 12 inputs, but gave 11 samples and 0 rejects"):
        build(photos, out, update=update, limit=None)
    assert (out / "manifest.json").exists() == update


def test_a_source_that_changed_under_the_build_is_not_published(out):
    class Changing(Source):
        def records(self):
            return [Record.holding("a", "", Content(picture(0)), 0)]

        def check_unchanged(self):
            raise BuildError("it has changed")

    with pytest.raises(BuildError, match="it has changed"):
        build(Changing("custom"), out)
    assert not (out / "manifest.json").exists()


def test_a_remote_config_is_read_with_the_storage_options(photos, out, s3, monkeypatch):
    s3.fs.pipe(f"{s3.url}/run.toml", b"size = 8")
    access = {"key": os.environ["AWS_ACCESS_KEY_ID"], "secret": os.environ["AWS_SECRET_ACCESS_KEY"]}
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not-the-secret")
    assert build(photos, out, config=f"{s3.url}/run.toml", storage_options=access).buckets == {"8x8": 12}


def test_a_destinations_options_reach_no_source_on_another_kind_of_store(photos, tmp_path):
    given = []

    class Watched(MemoryFileSystem):
        protocol = "watched"

        def __init__(self, **options):
            given.append(options)
            super().__init__()

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("watched://"))

    fsspec.register_implementation("watched", Watched, clobber=True)
    fsspec.filesystem("memory").put(str(photos), f"{tmp_path}/in", recursive=True)
    assert build(f"watched://{tmp_path}/in", f"memory://{tmp_path}/out", storage_options={"token": "x"}).samples == 12
    assert given == [{}]
