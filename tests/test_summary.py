"""The summary says what matters, in good grammar, and its Python runs."""

import numpy as np
import pytest
from helpers import Counting, build, encoded, jpeg, photo_folder, picture, tarred, write

from shardwriter.format.npy import to_npy
from shardwriter.summary import in_singular


def loaded_by(summary):
    """Runs the printed code, and gives the fields that it delivers and the number of samples."""
    scope = {}
    exec("\n".join(line.strip() for line in summary.partition("Load it:\n")[2].splitlines()), scope)
    batches = list(scope["loader"])
    return set(batches[0]) - {"key", "padding"}, sum(len(batch["key"]) for batch in batches)


def test_a_note_that_holds_for_every_sample_of_its_kind_is_left_out(cli, tmp_path, out):
    source = write(tmp_path / "in", {"a.jpg": picture(0), "b.jpg": picture(1)})
    shown = cli("build", source, out).out
    assert "Notes:" not in shown
    assert loaded_by(shown) == ({"image"}, 2)

    write(source, {"metadata.csv": "file_name,text,label\na.jpg,a cat,3"})
    shown = cli("build", source, tmp_path / "some").out
    assert "  1  image without a caption\n" in shown
    assert "  1  image without a label\n" in shown
    assert loaded_by(shown) == ({"image", "caption", "label"}, 2)


def test_missing_captions_are_noted_where_an_encoder_wanted_them(cli, tmp_path, out):
    source = write(tmp_path / "in", {"a.jpg": picture(0), "b.jpg": picture(1)})
    build(source, out, encoders=[Counting("length", "captions")])
    assert "  2  images without a caption\n" in cli("info", out).out


def test_one_of_everything(cli, tmp_path, out):
    source = write(tmp_path / "in", {"a.jpg": picture(0), "notes.pdf": "x"})
    result = cli("build", source, out, "--size", 128)
    for line in (": 1 sample in 1 shard, ", "  1  image enlarged\n", "  1  other file skipped\n"):
        assert line in result.out
    assert result.err.startswith("1/1 image, ")


@pytest.mark.parametrize(
    ("note", "singular"),
    [
        ("broken colour profiles ignored", "broken colour profile ignored"),
        ("images with several captions", "image with several captions"),
        ("caption files without an image in masks", "caption file without an image in masks"),
        ("table rows that lack their last cells, such as", "table row that lacks its last cells, such as"),
        ("entries of --include or --exclude that match no", "entry of --include or --exclude that matches no"),
        ("classes made of subfolders, which", "class made of subfolders, which"),
        ("more occurrences in an epoch, through repeats", "more occurrence in an epoch, through repeats"),
        ("faces found by my own encoder in images", "faces found by my own encoder in images"),
    ],
)
def test_notes_in_the_singular(note, singular):
    assert in_singular(note) == singular


def test_the_snippet_loads_what_the_models_cached(cli, photos, tmp_path, tiny_vae, tiny_clip, tiny_pipeline):
    models = ["--vae", tiny_vae, "--flip", "--clip", tiny_clip, "--text-encoder", tiny_pipeline("sdxl")]
    fields, samples = loaded_by(cli("build", photos, tmp_path / "out", "--size", 32, *models).out)
    assert fields == {"latent", "clip_image", "clip_text", "text_hidden", "text_pooled", "text_mask", "caption"}
    assert samples == 12


@pytest.mark.parametrize("size", [None, 32])
@pytest.mark.parametrize("spatial", [False, True])
def test_the_snippet_loads_companions_and_a_users_fields(cli, photos, tmp_path, out, size, spatial):
    encoder, edges = Counting(), photo_folder(tmp_path / "edges", 12)
    encoder.spatial = spatial
    build(photos, out, size=size, conditioning=edges, mask=edges, encoders=[encoder])
    pictures = set() if spatial and not size else {"image", "conditioning", "mask"}
    assert loaded_by(cli("info", out).out) == ({"mean", "caption", *pictures}, 12)


def test_the_snippet_loads_indexed_shards_whose_samples_differ(cli, tmp_path):
    contents = {"a.jpg": jpeg(0), "a.depth.npy": to_npy(np.zeros(3)), "a.mask.png": encoded(picture(0), "PNG")}
    source = write(tmp_path / "theirs", {"0.tar": tarred(contents | {"b.jpg": jpeg(1, (40, 40))})})
    fields, samples = loaded_by(cli("index", source, "--index", tmp_path / "theirs-index").out)
    assert (fields, samples) == ({"image"}, 2)
