import io
import json
import zipfile

import numpy as np
import pytest
from helpers import build, column, distance, jpeg, picture, stored, tree, write
from PIL import Image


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


def test_kohya(cli, full, out):
    assert cli("export", full, out, "--to", "kohya").status == 0
    metadata = json.loads((out / "metadata.json").read_text())
    assert len(metadata) == 45
    stem, sample = next(stem for stem in metadata if stem.endswith("_003")), stored(full)["003.jpg"]
    assert metadata[stem] == {"caption": "photo 3", "train_resolution": [80, 48]}
    assert ((out / f"{stem}.txt").read_text(), (out / f"{stem}.png").read_bytes()) == ("photo 3", sample["raw"]["png"])
    arrays = np.load(out / f"{stem}.npz")
    assert arrays["latents"].dtype == np.float32
    assert np.allclose(arrays["latents"], sample["latent"].astype("f4") / 0.5 + 0.25)
    assert np.allclose(arrays["latents_flipped"], sample["latent_flip"].astype("f4") / 0.5 + 0.25)
    assert (arrays["original_size"].tolist(), arrays["crop_ltrb"].tolist()) == ([128, 64], [0, 4, 80, 44])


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
    assert (len(new), {name.rpartition("/")[0] for name in new}) == (13, {"deep/er"})
    assert "not empty" in cli("export", out, write(tmp_path / "mine", {"metadata.json": "mine"}), "--to", "kohya").err
