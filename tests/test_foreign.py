"""Other people's WebDataset shards mean the same to `build`, `index`, the loader and `export`."""

import gzip
import io
import json
import random
import tarfile

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from helpers import build, column, distance, encoded, jpeg, picture, rejects, stored, tarred, write
from PIL import Image

import shardwriter
from shardwriter.errors import OptionError
from shardwriter.format.npy import to_npy
from shardwriter.loaders import Dataset, Loader, RandomCaption
from shardwriter.options import flag_of


def shards(folder, *contents, compression=""):
    suffix = ".tar" + (f".{compression}" if compression else "")
    return write(folder, {f"{n:03d}{suffix}": tarred(one, compression) for n, one in enumerate(contents)})


def flags(options):
    return [part for name, value in options.items() for part in (flag_of(name), value)]


def meaning(dataset):
    """What training gets of each sample, in a form that does not depend on keys."""
    fields = json.loads(manifest_of(dataset))["fields"]
    wanted = ["image", "caption", "captions", "original_size", *({"label", "label_name"} & set(fields))]
    return sorted(
        (
            sample["captions"],
            sample["caption"],
            int(sample.get("label", -1)),
            sample.get("label_name", ""),
            sample["original_size"].tolist(),
            sample["image"].numpy().tobytes(),
        )
        for sample in Dataset(dataset, fields=wanted)
    )


def manifest_of(dataset):
    return next(dataset.rglob("manifest.json")).read_text()


@pytest.fixture
def both(cli, tmp_path, out):
    """Builds and indexes the same shards, checks that they agree, and gives (captions, label) of each sample."""

    def run(source, **options):
        built = build(source, out, image_format="png", **options)
        result = cli("index", source, *flags(options))
        assert result.status == 0, result.err
        assert meaning(source) == meaning(out)
        assert json.loads(manifest_of(source))["rejects"] == built.rejects
        return [(captions, name or label) for captions, _, label, name, *_ in meaning(out)]

    return run


def png(seed):
    return encoded(picture(seed, (16, 16)), "PNG")


def random_shards(chance):
    """Shards in one of many layouts, the options that they need, and each sample's captions and label."""
    image = chance.choice(["png", "PNG", "image.png", "input.png", "png.gz", "picture"])
    caption_in = chance.choice(["txt", "text", "txt.gz", "json:caption", "json:prompt", "json:a.b", "en.cap", "c.json"])
    label_in = chance.choice([None, "cls", "cls.gz", "json:label", "json:a.kind", "id"])
    names, lines = chance.random() < 0.4, chance.random() < 0.3
    options = {"image_column": "picture"} if image == "picture" else {}
    options |= {"caption_per": "line"} if lines else {}
    if caption_in in ("json:a.b", "en.cap", "c.json"):
        options["caption_column"] = {"json:a.b": "a.b", "en.cap": "en", "c.json": "c.json"}[caption_in]
    if label_in in ("json:a.kind", "id") or (names and label_in == "json:label"):
        options["label_column"] = label_in.removeprefix("json:")

    def put(members, record, place, value):
        if place.startswith("json:a."):
            record.setdefault("a", {})[place[7:]] = value
        elif place.startswith("json:"):
            record[place[5:]] = value
        elif place.endswith(".json"):
            members[place] = json.dumps(value)
        else:
            text = "\r\n".join(value) if isinstance(value, list) else str(value)
            members[place] = (chance.choice(["", "\ufeff"]) + text + "\n").encode()

    contents, expected = [], []
    for shard in range(2):
        contents.append([])
        for n in range(chance.randint(3, 5)):
            members, record = {image: png(10 * shard + n)}, {"n": n, "original_width": 640, "original_height": 480}
            captions = [f"été {shard} {n}", "second"][: chance.choice([1, 2]) if n != 2 else 0]
            label = chance.choice(["cat", "dog", "owl"]) if names else chance.randrange(5)
            if captions:
                put(members, record, caption_in, captions)
            if label_in:
                put(members, record, label_in, label)
            members["json"] = json.dumps(record)
            if captions and "json" not in caption_in and not lines:
                captions = ["\n".join(captions)]
            expected.append((captions or [""], label if label_in else -1))
            order = chance.sample(sorted(members), len(members))
            contents[-1] += [
                (f"d/{n}.{one}", gzip.compress(members[one]) if one.endswith(".gz") else members[one]) for one in order
            ]
    return contents, options, expected


@pytest.mark.parametrize("seed", range(30))
def test_all_four_readers_agree(both, cli, tmp_path, out, seed):
    contents, options, expected = random_shards(random.Random(seed))
    source = shards(tmp_path / "in", *contents)
    assert sorted(both(source, **options), key=str) == sorted(expected, key=str)
    exported = []
    for name, dataset in (("built", out), ("indexed", source)):
        assert cli("export", dataset, tmp_path / name, "--to", "kohya").status == 0
        texts = {path.with_suffix(""): path.read_text() for path in (tmp_path / name).rglob("*.txt")}
        pictures = (tmp_path / name).rglob("*.png")
        exported.append(sorted((texts.get(one.with_suffix(""), ""), Image.open(one).tobytes()) for one in pictures))
    assert exported[0] == exported[1]
    assert sum("été" in text for text, _ in exported[0]) == sum(captions != [""] for captions, _ in expected)


def test_a_caption_is_picked_among_an_indexed_samples(both, tmp_path):
    source = shards(tmp_path / "in", *[{"a.png": png(n), "a.txt": "one\ntwo"} for n in range(2)])
    assert both(source, caption_per="line") == [(["one", "two"], -1)] * 2
    loader = Loader(source, 2, fields=["caption"], transforms=[RandomCaption()])
    assert {caption for _ in range(10) for batch in loader for caption in batch["caption"]} == {"one", "two"}


def test_index_takes_one_split_as_build_does(cli, tmp_path):
    names = [f"set-{split}-000{n}.tar" for split in ("train", "validation") for n in range(2)]
    source = write(tmp_path / "in", {name: tarred({"a.png": png(0), "a.txt": name}) for name in names})
    assert "2  shards outside the split train" in cli("index", source).out
    assert sorted(sample["caption"] for sample in Dataset(source)) == names[:2]
    assert cli("verify", source).status == 0
    assert "--index for a second set" in cli("index", source, "--split", "val").err
    assert cli("index", source, "--split", "val", "--index", tmp_path / "val").status == 0
    assert sorted(sample["caption"] for sample in Dataset(source, index=tmp_path / "val")) == names[2:]


def test_an_index_keeps_its_options_and_class_numbers_through_updates(cli, tmp_path):
    def shard(kind):
        return tarred({"a.png": png(0), "a.json": json.dumps({"alt": f"a {kind}", "kind": kind})})

    def seen():
        return sorted((sample["caption"], sample["label_name"], int(sample["label"])) for sample in Dataset(source))

    source = write(tmp_path / "in", {"1.tar": shard("dog"), "2.tar": shard("cat")})
    cli("index", source)
    assert "another --caption-column" in cli("index", source, "--caption-column", "alt").err
    cli("index", source, "--caption-column", "alt", "--label-column", "kind", "--update")
    assert seen() == [("a cat", "cat", 0), ("a dog", "dog", 1)]
    cli("index", write(source, {"0.tar": shard("ant")}), "--update")
    assert seen() == [("a ant", "ant", 2), ("a cat", "cat", 0), ("a dog", "dog", 1)]


def test_a_key_twice_side_by_side_loses_nothing_uncounted(both, tmp_path, out):
    twice = [("a.png", png(0)), ("a.txt", "first"), ("a.png", png(1)), ("a.txt", "second")]
    sorted_by_name = [("b.png", png(2)), ("b.png", png(3)), ("b.txt", "third"), ("b.txt", "fourth")]
    unpaired = [("c.png", png(4)), ("c.png", png(5)), ("c.txt", "whose?")]
    plain = [pair for n in range(5) for pair in ((f"{n}.png", png(n)), (f"{n}.txt", "plain"))]
    found = both(shards(tmp_path / "in", plain, twice + sorted_by_name + unpaired))
    assert [captions for captions, _ in found if captions != ["plain"]] == [["first"], ["third"]]
    assert [one["reason"] for one in rejects(out).values()] == ["duplicate id"] * 4
    assert distance(column(out, "image")["001.tar/b.png"], picture(2, (16, 16))) == 0


@pytest.mark.parametrize("compression", ["", "gz"])
def test_captions_far_from_their_images_stop_the_build_with_advice_that_works(tmp_path, out, compression):
    apart = {f"{n:03d}.png": png(n) for n in range(64)} | {f"{n:03d}.txt": f"tile {n}" for n in range(64)}
    source = shards(tmp_path / "in", apart, apart, compression=compression)
    with pytest.raises(OptionError, match=r"not side by side.*--source-type tar"):
        build(source, out, shard_samples=8)
    assert build(source, out, shard_samples=8, source_type="tar").samples == 128
    assert all(caption == f"tile {int(path[4:7])}" for path, caption in column(out, "caption").items())


def test_names_with_dots_are_samples_of_their_own(both, tmp_path, out):
    stems = ["20.05", "20.06", "p", "p.5", "q", "r", "scan v1.2"]
    members = {
        f"{stem}.{suffix}": data for n, stem in enumerate(stems) for suffix, data in (("png", png(n)), ("txt", stem))
    }
    assert both(shards(tmp_path / "in", members, members)) == [([stem], -1) for stem in stems for _ in range(2)]
    assert column(out, "caption")["000.tar/20.06.png"] == "20.06"


def test_several_pictures_need_an_option(both, cli, tmp_path, out):
    members = {f"{n}.{suffix}": png(10 * n + at) for n in range(2) for at, suffix in enumerate(("1.png", "2.png"))}
    members = dict(sorted((members | {"0.json": "{}", "1.json": "{}"}).items()))
    source = shards(tmp_path / "in", members, members)
    with pytest.raises(OptionError, match=r"1\.png, 2\.png: name the image with --image-column"):
        build(source, out)
    assert "--image-column" in cli("index", source).err
    assert build(source, tmp_path / "all", source_type="tar").samples == 8
    assert len(both(source, image_column="2")) == 4
    assert distance(Dataset(source)["000/1"]["image"].permute(1, 2, 0), picture(11, (16, 16))) == 0


def test_a_text_member_under_another_name_is_pointed_out(both, cli, tmp_path):
    members = {"a.input.png": png(0), "a.outputs.txt": "a tile"}
    source = shards(tmp_path / "in", members, members)
    for command in (["build", source, tmp_path / "plain"], ["index", source, "--index", tmp_path / "index"]):
        assert "--caption-column outputs.txt would give one" in cli(*command).out
    with pytest.raises(OptionError, match=r"they have outputs\.txt"):
        build(source, tmp_path / "slip", caption_column="output")
    assert both(source, caption_column="outputs") == [(["a tile"], -1)] * 2


def test_two_usual_caption_keys_need_an_option(both, tmp_path, out):
    members = {"a.png": png(0), "a.json": json.dumps({"text": "sign", "prompt": "a sign", "category": "site"})}
    source = shards(tmp_path / "in", members)
    with pytest.raises(OptionError, match="choose one with --caption-column"):
        build(source, out)
    assert both(source, caption_column="prompt") == [(["a sign"], -1)]


def test_gzipped_arrays_and_a_second_plain_picture(cli, tmp_path, out):
    members = {"a.jpg": jpeg(0), "a.png": png(1), "a.depth.npy.gz": gzip.compress(to_npy(np.arange(3)))}
    source = shards(tmp_path / "in", members)
    build(source, out, drop="png")
    cli("index", source)
    for sample in (Dataset(source)[0], Dataset(out)[0]):
        assert (sample["depth"].tolist(), sample["image"].shape) == ([0, 1, 2], (3, 48, 64))


def test_what_is_no_sample_is_a_reject_or_counted(both, tmp_path, out):
    file = io.BytesIO(
        tarred({"README": "x", ".a.png": png(0), "a.png": png(1), "a.txt": "a", "b.png": png(2), "b.txt": "b"})
    )
    with tarfile.open(fileobj=file, mode="a") as tar:
        link = tarfile.TarInfo("c.png")
        link.type, link.linkname = tarfile.LNKTYPE, "a.png"
        tar.addfile(link)
    plain = {"0.png": png(0), "0.txt": "0", "1.png": png(1), "1.txt": "1"}
    source = write(tmp_path / "in", {"0.tar": tarred(plain), "1.tar": file.getvalue()})
    assert len(both(source)) == 4
    assert rejects(out)["1.tar/c.png"]["reason"] == "unreadable"
    for dataset in (source, out):
        notes = json.loads(manifest_of(dataset))["notes"]
        assert (notes["hidden images skipped"], notes["members without a suffix skipped"]) == (1, 1)


def test_a_mask_in_the_first_sample_is_not_its_missing_image(both, tmp_path, out):
    members = {"0.depth.png": png(9)} | {f"{n}.{one}": png(n) for n in (1, 2, 3) for one in ("png", "depth.png")}
    assert len(both(shards(tmp_path / "in", members))) == 3
    assert rejects(out)["000.tar/0"]["reason"] == "no image"


def test_a_folder_of_our_datasets_is_not_taken_for_foreign_shards(cli, photos, tmp_path, out):
    write(photos, {"000.txt": "one\ntwo", "metadata.csv": "file_name,score\n000.jpg,5"})
    parts = [tmp_path / "sets" / name for name in "ab"]
    for part, positions in zip(parts, ("0-6", "6-12")):
        build(photos, part, positions=positions)
    with pytest.raises(OptionError, match="pass each as a source of its own"):
        build(tmp_path / "sets", out)
    assert "to the Loader as a list" in cli("index", tmp_path / "sets").err
    build(parts, out)
    assert column(out, "key") == column(parts[0], "key") | column(parts[1], "key")

    build(f"{parts[0]}/*.tar", tmp_path / "loose")
    (sample,) = [
        one for one in Dataset(tmp_path / "loose", fields=["captions", "metadata"]) if len(one["captions"]) == 2
    ]
    assert (sample["captions"], sample["metadata"]) == (["one", "two"], {"score": 5})
    assert len(stored(tmp_path / "loose")) == 6


@pytest.mark.parametrize("nested", [False, True])
def test_img2datasets_parquet_loses_its_exif_and_gives_the_original_size(tmp_path, out, nested):
    record = {"key": "0", "status": "success", "exif": '{"GPS GPSLatitude": "[48, 51]"}', "url": "u"}
    record |= {"width": 64, "height": 48, "original_width": 640, "original_height": 480}
    row = {"jpg": jpeg(0), "caption": "a tile"} | ({"json": record} if nested else record)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "0.parquet")
    build(tmp_path / "0.parquet", out)
    (sample,) = Dataset(out, fields=["caption", "metadata", "original_size"])
    assert (sample["caption"], sample["original_size"].tolist()) == ("a tile", [480, 640])
    assert sample["metadata"] == ({"json": {"url": "u"}} if nested else {"url": "u"})


def test_a_path_reaches_into_a_parquet_struct(tmp_path, out):
    row = {"image": jpeg(0), "sentences": [{"raw": "one"}, {"raw": "two"}], "about": {"kind": "tile"}}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "0.parquet")
    manifest = build(tmp_path / "0.parquet", out, caption_column="sentences[].raw", label_column="about.kind")
    assert (column(out, "captions"), manifest.class_names) == ({"0.parquet/0": ["one", "two"]}, ["tile"])


def test_a_table_for_shards_gets_advice_that_works(tmp_path, out):
    source = shards(tmp_path / "in", *[{f"{n}.png": png(n), f"{n}.cls": "0"} for n in range(2)])
    table = write(tmp_path, {"c.csv": "file_name,caption\n0.png,zero\n1.png,one"}) / "c.csv"
    with pytest.raises(OptionError, match="--source-type tar"):
        build(source, out, captions=table)
    build(source, out, captions=table, source_type="tar")
    assert sorted(column(out, "caption").values()) == ["one", "zero"]


def test_the_advice_for_pictures_that_only_some_samples_have_works(tmp_path, out):
    members = {"a.1.png": png(0), "a.json": "{}", "b.1.png": png(1), "b.2.png": png(2), "b.json": "{}"}
    source = shards(tmp_path / "in", members, members)
    with pytest.raises(OptionError, match=r"--image-column.*--drop"):
        build(source, out)
    manifest = build(source, out, image_column="1.png", drop="2.png")
    assert (manifest.samples, manifest.rejects) == (4, {})


def test_no_position_is_stored_from_a_shards_json(tmp_path, out):
    record = {"GPSLatitude": 48.8, "photos": [{"geoData": {"latitude": 48.8}, "title": "a"}], "original_width": 640.0}
    source = shards(tmp_path / "in", {"a.png": png(0), "a.json": json.dumps(record | {"original_height": 480.0})})
    build(source, out)
    (sample,) = stored(out).values()
    assert (b"48.8" in sample["raw"]["json"], sample["original_width"]) == (False, 640)


def test_a_conditioning_image_of_any_format_is_cropped_with_its_image(tmp_path, out):
    members = {"a.png": encoded(picture(0, (96, 48)), "PNG"), "a.conditioning.jpg": jpeg(0, (48, 24))}
    build(shards(tmp_path / "in", members), out, size=32)
    sample = Dataset(out)[0]
    assert distance(sample["conditioning"], sample["image"]) < 6


def test_a_lone_shard_gives_the_captions_that_it_gives_beside_others(both, tmp_path):
    assert both(shards(tmp_path / "in", {"a.png": png(0), "a.txt": "a photo\nof red"})) == [(["a photo\nof red"], -1)]


def test_two_images_of_one_key_are_a_sample_and_a_reject(both, tmp_path, out):
    members = {f"{n}.{suffix}": data for n in range(3) for suffix, data in (("png", png(n)), ("txt", "plain"))}
    members |= {"z.png": png(5), "z.png.txt": "fifth", "z.webp": png(6), "z.webp.txt": "sixth"}
    assert both(shards(tmp_path / "in", members, members))[:3] == [(["fifth"], -1)] * 2 + [(["plain"], -1)]
    assert sorted(rejects(out)) == ["000.tar/z#1", "001.tar/z#1"]


def test_the_advice_for_a_damaged_index_works(cli, tmp_path):
    source = shards(tmp_path / "in", *[{"a.png": png(0), "a.alt": "a tile"}] * 2)
    cli("index", source, "--caption-column", "alt")
    (source / ".shardwriter/001.index").write_bytes(b"damaged")
    assert "`shardwriter index` rebuilds it" in cli("verify", source).out
    assert (cli("index", source).status, cli("verify", source).status) == (0, 0)
    assert [sample["caption"] for sample in Dataset(source)] == ["a tile"] * 2


def test_plain_headers_beside_extended_ones(tmp_path):
    keys = ["a", "b", "é" * 80, "c"]
    shards = write(tmp_path / "shards", {"0.tar": tarred({f"{key}.jpg": jpeg(n) for n, key in enumerate(keys)})})
    assert shardwriter.index(shards).samples == 4
    assert shardwriter.verify(shards)
