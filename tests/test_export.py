import io
import json
import re
import tomllib
import zipfile
from pathlib import Path

import numpy as np
import pytest
from helpers import Counting, build, column, distance, encoded, jpeg, picture, stored, tarred, tree, write
from PIL import Image

import shardwriter
from shardwriter.imaging.buckets import Buckets


@pytest.mark.parametrize("name", ["gan.zip", "gan"])
def test_stylegan(cli, tiny_clip, tmp_path, out, name):
    items = [
        {"image": picture(n).convert("L" if n else "RGB"), "label": n % 2, "captions": ["a", "b"][: n + 1]}
        for n in range(3)
    ]
    build(items, out, size=32, clip=tiny_clip)
    assert cli("export", out, tmp_path / name, "--to", "stylegan").status == 0
    if name.endswith(".zip"):
        archive = zipfile.ZipFile(tmp_path / name)
        assert {member.compress_type for member in archive.infolist()} == {zipfile.ZIP_STORED}
        files = {member: archive.read(member) for member in archive.namelist()}
    else:
        files = tree(tmp_path / name)
    described, names = json.loads(files.pop("dataset.json")), [f"00000/img0000000{n}.png" for n in range(3)]
    assert sorted(files) == names
    for at, (file, sample) in enumerate(zip(names, stored(out).values())):
        assert distance(Image.open(io.BytesIO(files[file])), Image.fromarray(sample["image"]).convert("RGB")) == 0
        assert len(files[file]) > 32 * 32 * 3  # not compressed
        assert described["labels"][at] == [file, sample["label"]]
        assert described["clip_img_features"][at] == [file, sample["clip_image"].tolist()]
        assert described["clip_txt_features"][at] == [file, sample["clip_text"].tolist()]
    build(tmp_path / name, tmp_path / "back")
    assert column(tmp_path / "back", "label") == dict(described["labels"])


def test_stylegan_keeps_grey_and_refuses_other_sizes(cli, full, tmp_path, out):
    build([{"image": np.zeros((32, 32), np.uint8)}], out)
    cli("export", out, tmp_path / "gan", "--to", "stylegan")
    assert Image.open(tmp_path / "gan/00000/img00000000.png").mode == "L"
    assert json.loads((tmp_path / "gan/dataset.json").read_text()) == {"labels": None}
    assert "power-of-two" in cli("export", full, tmp_path / "other", "--to", "stylegan").err


def exported(dataset, dest, to):
    """The summary's counts of what was left out, by the first word of each."""
    summary = shardwriter.export(dataset, dest, to=to)
    counts = {what: int(count) for count, what in re.findall(r"^ +(\d+)  (\w+)", summary, re.MULTILINE)}
    assert counts.pop("key") == int(summary.split()[1])
    return counts


def stylegan_source(folder, labels):
    names = [f"00000/i{n}.png" for n in range(len(labels))]
    described = json.dumps({"labels": [[name, label] for name, label in zip(names, labels) if label is not None]})
    return write(folder, {name: picture(n, (32, 32)) for n, name in enumerate(names)} | {"dataset.json": described})


@pytest.mark.parametrize(
    ("labels", "expected", "left_out"),
    [
        ([[1.0, 0.25], [0.0, -3.5], [2, 0]], [[1.0, 0.25], [0.0, -3.5], [2, 0]], {}),
        (["2", "0", "1"], [2, 0, 1], {}),
        ([0, None, 1], None, {"label": 2}),
        ([[1.0], [0.0, 1.0], [1.0]], None, {"label": 3}),
        ([[[1]], [[2]], [[3]]], None, {"label": 3}),
    ],
)
def test_stylegan_labels_come_back_or_are_counted(tmp_path, out, labels, expected, left_out):
    build(stylegan_source(tmp_path / "in", labels), out)
    counts = exported(out, tmp_path / "gan", "stylegan")
    assert {what: count for what, count in counts.items() if what != "label_name"} == left_out
    written = json.loads((tmp_path / "gan/dataset.json").read_text())["labels"]
    if expected is None:
        assert written is None
    else:
        by_picture = {Image.open(tmp_path / "gan" / name).tobytes(): label for name, label in written}
        assert [by_picture[picture(n, (32, 32)).tobytes()] for n in range(3)] == expected


@pytest.mark.parametrize(
    ("to", "its_own"),
    [("kohya", {"label": 2}), ("stylegan", {"caption": 1, "label_name": 2, "mask": 2, "conditioning": 2})],
)
def test_every_field_that_has_no_place_is_counted(tmp_path, out, to, its_own):
    both = {"depth": np.zeros(2), "mask": picture(2), "conditioning": picture(3)}
    items = [
        {"image": picture(0), "label": "cat", "caption": "a cat", "score": 1, **both},
        {"image": picture(1), "label": "dog", **both},
    ]
    build(items, out, size=32, encoders=[Counting()])
    assert exported(out, tmp_path / to, to) == {"depth": 2, "mean": 2, "metadata": 1, "original_size": 2} | its_own


def kohya_files(folder):
    """By the caption's first line: the image's path without its suffix, and its entry in the metadata."""
    metadata = json.loads((folder / "metadata.json").read_text())
    assert all((folder / name).is_file() for name in metadata)  # kohya joins each key to the folder as it is
    return {one["caption"].partition("\n")[0]: ((folder / name).with_suffix(""), one) for name, one in metadata.items()}


def kohya_config(path):
    (dataset,) = tomllib.loads(path.read_text())["datasets"]
    return dataset


def test_kohya(full, out):
    assert exported(full, out, "kohya") == {"clip_image": 45, "clip_text": 45}
    files, sample = kohya_files(out), stored(full)["003.jpg"]
    assert len(files) == 45
    stem, entry = files["photo 3"]
    captions = "photo 3\nsecond of 3\nthird of 3"
    assert entry == {"caption": captions, "image_size": [80, 48], "train_resolution": [80, 48]}
    assert stem.with_suffix(".txt").read_text() == captions
    assert stem.with_suffix(".png").read_bytes() == sample["raw"]["png"]
    arrays = np.load(stem.with_suffix(".npz"))
    assert arrays["latents"].dtype == np.float32
    assert np.allclose(arrays["latents"], sample["latent"].astype("f4") / 0.5 + 0.25)
    assert np.allclose(arrays["latents_flipped"], sample["latent_flip"].astype("f4") / 0.5 + 0.25)
    assert (arrays["original_size"].tolist(), arrays["crop_ltrb"].tolist()) == ([128, 64], [0, 4, 80, 44])

    config = kohya_config(out / "dataset.toml")
    assert (config["enable_wildcard"], config["subsets"]) == (True, [{"image_dir": str(out), "num_repeats": 1}])
    assert config["bucket_no_upscale"]
    buckets = Buckets(config["resolution"] ** 2, config["bucket_reso_steps"], 0, 0, upscale=False)
    assert all(buckets.choose(size := tuple(one["image_size"])) == (size, size) for _, one in files.values())


@pytest.mark.parametrize(("second", "braces"), [([], "a {red|blue} fox"), (["more"], "a {{red|blue}} fox")])
def test_kohya_captions_stay_text_and_none_is_an_empty_file(tmp_path, out, second, braces):
    captions = [["a {red|blue} fox"], [], ["two\n\nparagraphs", *second]]
    build([{"image": jpeg(n), "captions": some} for n, some in enumerate(captions)], out)
    assert exported(out, tmp_path / "kohya", "kohya") == {"line": 1}
    texts = sorted(path.read_text() for path in (tmp_path / "kohya").glob("*.txt"))
    assert texts == [braces, "\n".join(["two paragraphs", *second])]
    assert kohya_config(tmp_path / "kohya/dataset.toml").get("enable_wildcard", False) == bool(second)


def test_kohya_gets_repeats_masks_and_conditioning(tiny_vae, tmp_path, out):
    masks = {name: picture(n, (32, 32)).convert("L") for n, name in enumerate(("3_fox/a", "1_cat/b"))}
    source = write(tmp_path / "in", {f"{name}.jpg": picture(5, (64, 64)) for name in masks})
    write(tmp_path / "masks", {f"{name}.png": mask for name, mask in masks.items()})
    write(tmp_path / "edges", {f"{name}.png": picture(7, (32, 32)) for name in masks})
    companions = {"mask": tmp_path / "masks", "conditioning": tmp_path / "edges"}
    build(source, out, source_type="kohya", size=32, vae=tiny_vae, **companions)
    kohya = tmp_path / 'a "quoted" földer'
    assert exported(out, kohya, "kohya") == {"original_size": 2}

    for name, caption in zip(masks, ("fox", "cat")):
        stem, sample = kohya_files(kohya)[caption][0], stored(out)[f"{name}.jpg"]
        assert stem.parent.name == name[:2]
        assert np.array_equal(Image.open(stem.with_suffix(".png")), np.dstack([sample["image"], masks[name]]))
        cache = np.load(stem.with_suffix(".npz"))
        assert np.allclose(cache["alpha_mask"] * 255, masks[name], atol=1e-3)
        assert cache["original_size"].tolist() == [32, 32]  # kohya holds the conditioning image to it
        assert (
            distance(Image.open(kohya / "conditioning" / f"{stem.relative_to(kohya)}.png"), sample["conditioning"]) == 0
        )
    subsets = [{"image_dir": f"{kohya}/{n}_", "num_repeats": n} for n in (1, 3)]
    assert kohya_config(kohya / "dataset.toml")["subsets"] == [one | {"alpha_mask": True} for one in subsets]
    assert kohya_config(kohya / "controlnet.toml")["subsets"] == [
        one | {"conditioning_data_dir": f"{kohya}/conditioning/{one['num_repeats']}_"} for one in subsets
    ]
    assert exported(out, tmp_path / "gan", "stylegan")["repeats"] == 1


def test_references_are_counted_where_a_sample_has_some(tmp_path, out):
    source = write(tmp_path / "in", {"a.png": picture(0), "b.png": picture(1)})
    build(source, out, reference=write(tmp_path / "before", {"a.png": picture(2)}), optional_references=True)
    assert exported(out, tmp_path / "kohya", "kohya") == {"references": 1}


def unnumbered(folder):
    return {re.sub(r"\d{6}_", "", name): data for name, data in tree(folder).items()}


def test_kohya_gets_each_resolution_as_a_dataset_with_its_regularisation_images(tiny_vae, tmp_path, out):
    source = write(tmp_path / "in", {"large.png": picture(0, (128, 64)), "small.png": picture(1, (32, 32))})
    write(source, {"large.txt": "large", "small.txt": "small"})
    others = write(tmp_path / "others", {"other.png": picture(2, (64, 64)), "other.txt": "other"})
    options = {"bucket_step": 16, "no_upscale": True, "regularisation": others, "encoders": [FLUX], "vae": tiny_vae}
    build(source, out, resolutions=[32, 64], **options)
    kohya = tmp_path / "kohya"
    assert exported(out, kohya, "kohya") == {}
    datasets = tomllib.loads((kohya / "dataset.toml").read_text())["datasets"]
    for resolution, dataset, names in zip((32, 64), datasets, (["large", "small"], ["large"]), strict=True):
        training, regularising = dataset["subsets"]
        assert (training.get("is_reg"), regularising["is_reg"], dataset["resolution"]) == (None, True, resolution)
        assert training["image_dir"] == f"{kohya}/{resolution}/1_"
        assert sorted(path.read_text() for path in Path(training["image_dir"]).glob("*.txt")) == names

        build(source, alone := tmp_path / f"alone{resolution}", buckets=resolution, **options)
        shardwriter.export(alone, expected := tmp_path / f"expected{resolution}", to="kohya")
        ours = unnumbered(kohya / str(resolution))
        assert len(ours) == 4 * (len(names) + 1)  # an image, a caption and two caches
        assert ours.items() <= unnumbered(expected).items()
    assert "2  smaller resolutions" in shardwriter.export(out, tmp_path / "images", to="images")


def test_kohya_gets_added_latents_only_of_the_images_that_it_gets(tiny_vae, tmp_path, out):
    source = write(tmp_path / "in", {"a.png": picture(0, (64, 64))})
    build(source, out, resolutions=[32, 64], bucket_step=16)
    shardwriter.add(out, vae=tiny_vae, quiet=True)
    assert exported(out, tmp_path / "stored", "kohya") == {}
    assert [np.load(path)["latents"].shape[1] for path in sorted((tmp_path / "stored").rglob("*.npz"))] == [4, 8]

    build(source, plain := tmp_path / "plain")
    shardwriter.add(plain, vae=tiny_vae, resolutions=[32, 64], bucket_step=16, quiet=True)
    assert exported(plain, tmp_path / "fitted", "kohya") == {"latent": 1}
    assert not list((tmp_path / "fitted").rglob("*.npz"))


@pytest.mark.parametrize(("size", "caches"), [(64, 1), (32, 0)])
def test_kohya_gets_latents_that_were_added_with_the_size_of_all_images(tiny_vae, tmp_path, size, caches):
    theirs = write(tmp_path / "theirs", {"0.tar": tarred({"a.jpg": jpeg(0, (64, 64)), "a.txt": "a fox"})})
    shardwriter.index(theirs)
    shardwriter.add(theirs, vae=tiny_vae, size=size, quiet=True)
    shardwriter.export(theirs, tmp_path / "kohya", to="kohya")
    assert len(list((tmp_path / "kohya").glob("*.npz"))) == caches


class Latents:
    """Stands for a VAE with this normalisation."""

    name, fields, reads, chunk_size = "latent", ("latent",), "pixels", 1

    def __init__(self, channels, stride, shift, scale, **more):
        self.identity, self.shape = {"shift": shift, "scale": scale, **more}, (channels, 32 // stride, 64 // stride)

    def prepare(self, pixels, notes):
        return pixels

    def encode(self, prepared):
        return [{"latent": np.full(self.shape, 2, np.float16)} for _ in prepared]


@pytest.mark.parametrize(
    ("vae", "suffixes", "value"),
    [
        (Latents(16, 8, 0.1159, 0.3611), ["flux", "lumina"], 2),
        (Latents(16, 8, 0.0609, 1.5305), ["sd3"], 2 / 1.5305 + 0.0609),
        (Latents(16, 8, [-0.7571] * 16, [1 / 2.8184] * 16), ["anima"], 2),
        (Latents(64, 32, 0.0, 0.75289), ["hi"], 2 / 0.75289),
        (Latents(16, 8, [-0.7571] * 16, [1 / 2.8184] * 16, alpha="opaque"), [], None),  # Qwen-Image-Layered
        (Latents(4, 8, 0.0, 1.0), [], None),  # TAESD
        (Latents(4, 4, 0.0, 0.08333), [], None),
        (Latents(32, 32, 0.0, 0.41407), [], None),
    ],
)
def test_each_familys_latents_are_where_kohya_looks(tmp_path, out, vae, suffixes, value):
    build([{"image": jpeg(0, (64, 32))}], out, size="64x32", encoders=[vae])
    assert exported(out, tmp_path / "kohya", "kohya") == ({} if suffixes else {"latent": 1})
    caches = sorted((tmp_path / "kohya").glob("*.npz"))
    assert [path.name for path in caches] == [f"000000_0_0064x0032_{suffix}.npz" for suffix in suffixes]
    size = "1x2" if suffixes == ["hi"] else "4x8"
    for arrays in map(np.load, caches):
        assert sorted(arrays) == [f"crop_ltrb_{size}", f"latents_{size}", f"original_size_{size}"]
        assert arrays[f"latents_{size}"].shape == vae.shape
        assert np.allclose(arrays[f"latents_{size}"], value)


class Text:
    """Stands for a family's text encoders, at their real widths."""

    name, fields, reads, chunk_size = "text_hidden", ("text_hidden", "text_mask", "text_pooled"), "captions", 1

    def __init__(self, preset, tokens, width, pooled_width, **more):
        self.identity = {"model": "org/model", "preset": preset, **more}
        numbers = np.random.default_rng(0).integers(-100, 100, (tokens + 1, width)).astype(np.float16)
        self.hidden, self.mask, self.pooled = numbers[1:], np.arange(tokens) % 77 < 3, numbers[0, :pooled_width]

    def prepare(self, captions, notes):
        return len(captions)

    def encode(self, counts):
        rows = dict(zip(self.fields, (self.hidden, self.mask, self.pooled)))
        return [{field: np.stack([row] * count) for field, row in rows.items()} for count in counts]


SDXL, FLUX = Text("sdxl", 77, 2048, 1280), Text("flux", 8, 4096, 768)
SD3 = Text("sd3", 77 + 8, 4096, 2048, dtypes={"text_hidden": "bfloat16"})
TEXT_CACHES = {
    "_te_outputs.npz": (
        SDXL,
        {"hidden_state1": SDXL.hidden[:, :768], "hidden_state2": SDXL.hidden[:, 768:], "pool2": SDXL.pooled},
    ),
    "_flux_te.npz": (
        FLUX,
        {"l_pooled": FLUX.pooled, "t5_out": FLUX.hidden, "txt_ids": np.zeros((8, 3))}
        | {"t5_attn_mask": FLUX.mask, "apply_t5_attn_mask": False},
    ),
    "_sd3_te.npz": (
        SD3,
        {"lg_out": SD3.hidden[:77, :2048], "lg_pooled": SD3.pooled, "t5_out": SD3.hidden[77:]}
        | {"clip_l_attn_mask": SD3.mask[:77], "clip_g_attn_mask": SD3.mask[:77], "t5_attn_mask": SD3.mask[77:]}
        | {"apply_lg_attn_mask": False, "apply_t5_attn_mask": False},
    ),
}


@pytest.mark.parametrize("suffix", TEXT_CACHES)
def test_each_familys_text_is_where_kohya_looks_unless_it_would_encode_another(tmp_path, out, suffix):
    encoder, expected = TEXT_CACHES[suffix]
    captions = [["a fox"], ["a fox!"], ["two\n\nparagraphs"], []]
    build([{"image": jpeg(n), "captions": some} for n, some in enumerate(captions)], out, encoders=[encoder])
    summary = shardwriter.export(out, kohya := tmp_path / "kohya", to="kohya")
    cached = ["a fox", "a fox!"] if encoder is FLUX else ["a fox"]
    paths = [f"{kohya_files(kohya)[caption][0]}{suffix}" for caption in cached]
    assert sorted(map(str, kohya.glob("*.npz"))) == sorted(paths)
    assert f"{4 - len(cached)}  text_hidden, as kohya would encode that caption otherwise" in summary
    assert ("--max_token_length" if encoder is SDXL else "_to_disk --t5xxl_max_token_length 8") in summary
    arrays = np.load(paths[0])
    assert sorted(arrays) == sorted(expected)
    assert all(np.array_equal(arrays[key], expected[key]) for key in expected)


@pytest.mark.parametrize(
    ("encoder", "captions"),
    [(FLUX, ["a", "b"]), (Text("sd", 77, 768, 768), ["a"]), (Text("sdxl", 40, 2048, 1280), ["a"])],
)
def test_text_that_kohya_would_misread_is_left_out(tmp_path, out, encoder, captions):
    build([{"image": jpeg(0), "captions": captions}], out, encoders=[encoder])
    assert exported(out, tmp_path / "kohya", "kohya")["text_hidden"] == 1
    assert not list((tmp_path / "kohya").glob("*.npz"))


def test_indexed_shards_lose_their_exif_and_an_image_that_does_not_decode_is_counted(cli, tmp_path, out):
    tags = Image.Exif()
    tags[0x013B] = "SECRET"
    square = encoded(picture(0, (32, 32)), exif=tags)
    members = {"a.jpg": square, "a.json": '{"caption": "a fox"}', "a.mask.jpg": jpeg(1, (16, 16))}
    shards = write(tmp_path / "theirs", {"0.tar": tarred(members | {"b.jpg": square[:-150], "b.txt": "cut"})})
    assert cli("index", shards).status == 0
    summary = cli("export", shards, out, "--to", "kohya").out
    assert "Wrote 1 sample to" in summary
    assert "1  the whole sample" in summary
    assert "Could not use 0/b: truncated" in summary
    image = Image.open(kohya_files(out)["a fox"][0].with_suffix(".png"))
    assert distance(image.getchannel("A"), picture(1, (32, 32)).convert("L")) < 4
    assert not any(b"SECRET" in data for data in tree(out).values())
    assert exported(shards, tmp_path / "gan", "stylegan")["the"] == 1


@pytest.mark.parametrize("field", ["mask", "conditioning"])
def test_kohya_leaves_out_a_sample_whose_companion_has_another_shape(cli, tmp_path, out, field):
    members = {}
    for key, size in (("a", (16, 16)), ("b", (16, 64))):
        members |= {f"{key}.jpg": jpeg(0, (32, 32)), f"{key}.{field}.png": encoded(picture(1, size), "PNG")}
    shards = write(tmp_path / "theirs", {"0.tar": tarred(members)})
    assert cli("index", shards).status == 0
    summary = shardwriter.export(shards, out, to="kohya")
    assert "Wrote 1 sample to" in summary
    assert "1  the whole sample" in summary
    assert f"0/b: bad {field}: another shape: it is 16x64, and the image is 32x32" in summary
    assert not any("000001" in name for name in tree(out))


def test_no_stored_name_writes_outside_and_nothing_is_overwritten(cli, tmp_path, out):
    build(
        [
            {"id": name, "image": jpeg(0)}
            for name in ("../../evil", f"{tmp_path}/evil", "..\\..\\evil", "..", "a/x", "b/x")
        ],
        out,
    )
    before = tree(tmp_path)
    assert cli("export", out, tmp_path / "deep/er", "--to", "kohya").status == 0
    new = tree(tmp_path).keys() - before.keys()
    assert (len(new), {name.rpartition("/")[0] for name in new}) == (8, {"deep/er"})
    assert "not empty" in cli("export", out, write(tmp_path / "mine", {"metadata.json": "mine"}), "--to", "kohya").err
