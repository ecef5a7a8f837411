"""References from the build to the batch: their sizes, their latents, and text that has seen them."""

import shutil
import tarfile

import numpy as np
import pytest
import torch
from helpers import build, is_whole, picture, stored, tree, write
from pyarrow import parquet

import shardwriter
from shardwriter.encoders import (
    CaptionsAndReferences,
    Encoder,
    TextEncoderOptions,
    VaeOptions,
    encode,
    load_text_encoder,
    load_vae,
)
from shardwriter.errors import BuildError, OptionError
from shardwriter.loaders import Dataset, DropCaption, Loader, RandomCaption, RandomCrop, RandomFlip, ToFloat

SAMPLES = 12
LATENTS = ["image", "latent", "references", "reference_latents", "source"]
TEXT = ["caption", "seen", "references"]


def make_edits(folder):
    """A third has no reference, a third has its own image, and a third has a tall picture besides."""
    for n in range(SAMPLES):
        image = picture(n, (96, 64))
        write(folder / "images", {f"{n}.png": image, f"{n}.txt": f"edit {n}\n{'!' * (n + 1)}"})
        references = [image, picture(100 + n, (40 + n, 200))][: n % 3]
        write(folder / "refs", {f"{n}_{at}.png": one for at, one in enumerate(references)})
    return folder


def build_edits(folder, dest, **options):
    given = {"reference": folder / "refs", "optional_references": True, "size": 64, "shard_samples": 5}
    return build(folder / "images", dest, **given | options)


@pytest.fixture
def edits(tmp_path):
    return make_edits(tmp_path / "edits")


@pytest.fixture(scope="module")
def built(tmp_path_factory, tiny_vae):
    folder = make_edits(tmp_path_factory.mktemp("edits"))
    build_edits(folder, folder / "out", vae=tiny_vae, flip=True)
    return folder / "out"


@pytest.fixture(scope="module")
def vae(tiny_vae):
    (encoder,) = load_vae(VaeOptions(vae=str(tiny_vae)))
    return encoder


class Own(Encoder):
    reads = "pixels"

    def __init__(self, name):
        self.name, self.fields, self.identity = name, (name,), {}

    def encode(self, prepared):
        return [{self.name: np.arange(3)} for _ in prepared]


class Sees(Encoder):
    """Gives the length of each caption, and the sum of the references."""

    name, fields, reads = "seen", ("seen",), "captions"

    def __init__(self):
        self.identity = {"sees_references": True}
        self.count = 0

    def encode(self, prepared):
        self.count += len(prepared)
        return [
            {"seen": np.array([value_of(one, references) for one in captions])} for captions, references in prepared
        ]


def value_of(caption, references):
    return [len(caption), sum(int(one.sum()) for one in references)]


def samples_of(dataset, fields, *transforms, **keywords):
    """Through a loader, which must deliver each sample once."""
    samples = []
    for batch in Loader(dataset, batch_size=3, fields=fields, transforms=transforms, **keywords):
        for at in np.flatnonzero(~batch["padding"]):
            sample = {name: value[at] for name, value in batch.items() if "reference" not in name}
            samples.append(sample | {name: [one[at] for one in batch[name]] for name in batch.keys() - sample.keys()})
    assert len({sample["key"] for sample in samples}) == len(samples) == shardwriter.info(dataset).samples
    return samples


def assert_latents_fit(dataset, vae, *transforms, **keywords):
    for sample in samples_of(dataset, LATENTS, *transforms, **keywords):
        for pixels, latent in zip(sample["references"], sample["reference_latents"], strict=True):
            (expected,) = encode(vae, [pixels.permute(1, 2, 0).numpy()])
            np.testing.assert_allclose(latent, expected["latent"], atol=2e-3)


def assert_text_fits(dataset):
    samples = samples_of(dataset, TEXT, RandomCaption(), DropCaption(0.4))
    assert {sample["caption"][:1] for sample in samples} >= {"", "e", "!"}
    for sample in samples:
        assert sample["seen"].tolist() == value_of(sample["caption"], sample["references"])


def test_a_batch_shares_the_number_and_the_shapes(built):
    manifest = shardwriter.info(built)
    assert manifest.needs == ["references"]
    batches = list(Loader(built, batch_size=4))
    shapes = [[tuple(one.shape) for one in batch["references"]] for batch in batches]
    assert sorted(shapes) == [[], [(4, 3, 64, 64)], [(4, 3, 64, 64), (4, 3, 128, 32)]]
    for batch in batches:
        assert [one.shape[2:] for one in batch["reference_latents"]] == [(8, 8), (16, 4)][: len(batch["references"])]
        assert all(torch.equal(one, batch["image"]) for one in batch["references"][:1])  # It was cropped alike.


def test_latents_are_those_of_the_references_also_flipped_and_in_processes(built, vae):
    assert_latents_fit(built, vae)
    assert_latents_fit(built, vae, RandomFlip(), processes=1)
    samples = samples_of(built, LATENTS, RandomFlip(), ToFloat(), lambda sample: sample)
    assert {bool(sample["flipped"]) for sample in samples} == {False, True}
    for sample in samples:
        assert all(torch.equal(one, sample["image"]) for one in sample["references"][:1])
        assert all(torch.allclose(one, sample["latent"], atol=2e-3) for one in sample["reference_latents"][:1])


def test_ranks_get_every_sample_once_and_resume(built):
    def loader(rank):
        return Loader(built, batch_size=2, rank=rank, world_size=2, fields=["references"])

    by_rank = [[batch["key"] for batch in loader(rank)] for rank in range(2)]
    assert sorted(key for keys in by_rank for batch in keys for key in batch) == sorted(
        sample["key"] for sample in stored(built).values()
    )
    first, second = loader(0), loader(0)
    for step, _ in enumerate(first):
        if step == 1:
            second.load_state_dict(first.state_dict())
    assert [batch["key"] for batch in second] == by_rank[0][2:]


def test_a_dataset_and_a_device_get_lists(built):
    for sample in Dataset(built, fields=LATENTS).__getitems__(range(SAMPLES)):
        count = int(sample["source"].removesuffix(".png")) % 3
        assert [one.shape for one in sample["references"]] == [(3, 64, 64), (3, 128, 32)][:count]
        assert len(sample["reference_latents"]) == count
    batches = Loader(built, batch_size=4, device="meta")
    assert {one.device.type for batch in batches for one in batch["references"]} == {"meta"}


def test_what_would_move_the_image_alone_is_refused(built):
    from torchvision.transforms import v2

    def halve(sample):
        return sample | {"image": sample["image"][:, :32]}

    fields = ["image", "references"]
    for keywords in ({"transforms": [RandomCrop(32)]}, {"transforms": [v2.RandomHorizontalFlip()]}, {"size": 32}):
        with pytest.raises(OptionError, match="references"):
            Loader(built, batch_size=2, fields=fields, **keywords)
        assert len(list(Loader(built, batch_size=4, fields=["image"], **keywords))) == 3
    with pytest.raises(OptionError, match="not the references"):
        list(Loader(built, batch_size=2, fields=fields, transforms=[halve]))


def test_reference_size_sizes_those_of_another_aspect(edits, out):
    build_edits(edits, out, reference_size=128)
    shapes = {tuple(one.shape[1:]) for sample in samples_of(out, ["references"]) for one in sample["references"]}
    assert shapes == {(64, 64), (256, 64)}
    with pytest.raises(OptionError, match="--reference-size needs --reference"):
        build(edits / "images", out.with_name("other"), reference_size=128)


def test_an_update_encodes_again_only_what_a_changed_reference_touches(edits, out, tiny_vae, vae):
    build_edits(edits, out, vae=tiny_vae, encoders=[Sees()])
    assert_text_fits(out)
    with pytest.raises(OptionError, match="saw the references"):
        Loader(out, batch_size=2, fields=TEXT, transforms=[RandomFlip()])
    with pytest.raises(OptionError, match="needs flipped latents"):
        Loader(out, batch_size=2, fields=["reference_latents"], transforms=[RandomFlip()])

    write(edits / "refs", {"1_0.png": picture(50), "3_0.png": picture(51)})
    write(edits / "images", {"2.png": picture(52, (96, 64))})
    with pytest.raises(BuildError, match="--update"):
        build_edits(edits, out, vae=tiny_vae, encoders=[Sees()])
    sees = Sees()
    assert build(edits / "images", out, update=True, encoders=[sees]).changes.changed == 3
    assert sees.count == 3
    assert_text_fits(out)

    build(edits / "images", out, update=True, encoders=[sees], flip=True)
    assert sees.count == 3
    assert_latents_fit(out, vae, RandomFlip())

    manifest = build(edits / "images", out, update=True, reference="none", drop="seen")
    assert not manifest.needs and not [name for name in manifest.fields if "reference" in name]


def test_added_fields_follow_references_and_captions(edits, out, tiny_vae, vae):
    build_edits(edits, out)
    shardwriter.add(out, vae=tiny_vae, flip=True, encoders=[Sees()], quiet=True)
    write(edits / "refs", {"1_0.png": picture(50)})
    sees = Sees()
    build(edits / "images", out, update=True, encoders=[sees])
    assert sees.count == 1
    table = write(edits, {"new.csv": "source,caption\n2.png,a new caption\n"}) / "new.csv"
    shardwriter.add(out, table=table, on="source", replace_captions=True, encoders=[sees], quiet=True)
    assert_text_fits(out)
    assert_latents_fit(out, vae, RandomFlip())
    with pytest.raises(OptionError, match="made from the stored references"):
        build(edits / "images", out, update=True, reference="none", encoders=[sees])

    build(out, edits / "copy")
    assert_text_fits(edits / "copy")
    assert_latents_fit(edits / "copy", vae, RandomFlip())
    write(edits, {"new.csv": "source,caption\n4.png,another\n"})
    shardwriter.add(edits / "copy", table=table, on="source", replace_captions=True, encoders=[sees], quiet=True)
    assert_text_fits(edits / "copy")


def test_text_that_sees_references_is_refused_without_them(edits, out):
    with pytest.raises(OptionError, match="pass --reference"):
        build(edits / "images", out, encoders=[Sees()])
    build(edits / "images", out, size=32)
    with pytest.raises(OptionError, match="with --reference"):
        shardwriter.add(out, encoders=[Sees()])


def test_a_copy_keeps_them_or_fits_them_anew(built, out, tiny_vae, vae):
    build(built, out)
    assert {path: one["raw"] for path, one in stored(out).items()} == {
        path: one["raw"] for path, one in stored(built).items()
    }
    assert "reference_latents" not in build(built, out.with_name("stale"), size=32).fields
    build(built, out.with_name("small"), size=32, vae=tiny_vae)
    assert_latents_fit(out.with_name("small"), vae)
    assert not build(built, out.with_name("plain"), drop="references").needs

    build(built, out.with_name("slim"), image_format="none")
    build(out.with_name("slim"), out.with_name("slim-copy"))
    samples = samples_of(out.with_name("slim-copy"), ["reference_latents"])
    assert sorted(len(one["reference_latents"]) for one in samples) == [0] * 4 + [1] * 4 + [2] * 4


def test_an_append_may_bring_more_or_none(edits, out):
    build_edits(edits, out)
    write(edits / "more", {"a.png": picture(1), **{f"three/a_{n}.png": picture(n) for n in range(3)}})
    build(edits / "more", out, append=True, reference=edits / "more/three")
    build(write(edits / "bare", {"b.png": picture(2)}), out, append=True, reference="none", optional_references=True)
    counts = {one["source"]: len(one["references"]) for one in samples_of(out, ["references", "source"])}
    assert (counts["a.png"], counts["b.png"], counts["2.png"]) == (3, 0, 2)

    build(edits / "bare", edits / "plain", size=64)
    with pytest.raises(BuildError, match="have no references"):
        build(edits / "more", edits / "plain", append=True, reference=edits / "more/three")


def test_the_other_commands_keep_them(built, out, vae):
    shutil.copytree(built, out)
    before = tree(out)
    for lost in [*out.glob("shard-*.index"), *out.glob("shard-*.catalog")]:
        lost.unlink()
    shardwriter.index(out)
    assert tree(out) == before
    shardwriter.remove(out, where="source == '2.png'")
    shardwriter.clean(out)
    assert is_whole(out)
    assert_latents_fit(out, vae)


def test_each_resolution_has_its_own(edits, out, tiny_vae, vae):
    sizes = {"size": None, "resolutions": [32, 64, 128], "bucket_step": 16, "no_upscale": True}
    build_edits(edits, edits / "added", **sizes)
    shardwriter.add(edits / "added", vae=tiny_vae, quiet=True)
    build_edits(edits, out, vae=tiny_vae, encoders=[Sees()], **sizes)
    write(edits / "refs", {"1_0.png": picture(50, (48, 32))})
    build(edits / "images", out, update=True, encoders=[Sees()], flip=True)
    build(out, edits / "copy")
    for resolution, tall in ((32, (3, 64, 16)), (64, (3, 128, 32))):
        assert_latents_fit(edits / "added", vae, resolutions=[resolution])
        assert_latents_fit(edits / "copy", vae, RandomFlip(), resolutions=[resolution])
        for sample in samples_of(out, LATENTS, resolutions=[resolution]):
            assert [one.shape for one in sample["references"]] == [sample["image"].shape, tall][
                : int(sample["source"].removesuffix(".png")) % 3
            ]


def test_add_encodes_them_at_each_stored_resolution(edits, out, tiny_vae, vae):
    build_edits(edits, out, size=None, buckets=64, bucket_step=16)
    with pytest.raises(OptionError, match="cannot be fitted as they load: give --resolutions to"):
        shardwriter.add(out, vae=tiny_vae, resolutions=[32, 64], bucket_step=16)
    build(edits / "images", out, update=True, resolutions=[32, 64])
    shardwriter.add(out, vae=tiny_vae, quiet=True)
    for resolution in (32, 64):
        assert_latents_fit(out, vae, resolutions=[resolution])


def test_regularisation_images_have_none(edits, out):
    write(edits / "reg", {"r.png": picture(1)})
    write(edits / "refs", {f"{n}.png": picture(n) for n in range(0, SAMPLES, 3)})
    manifest = build_edits(edits, out, optional_references=False, regularisation=edits / "reg")
    assert (manifest.samples, manifest.notes["images without a reference"]) == (SAMPLES + 1, 1)


def test_exports_and_the_preview_have_them_or_say_that_they_do_not(built, tmp_path, cli):
    assert "--reference" in cli("export", built, tmp_path / "files", "--to", "images").out
    build(tmp_path / "files", tmp_path / "again", reference=tmp_path / "files/references", optional_references=True)
    before, after = ({one["caption"]: one["raw"] for one in stored(d).values()} for d in (built, tmp_path / "again"))
    assert all(after[caption]["references.zip"] == raw["references.zip"] for caption, raw in before.items())

    assert "references" in cli("export", built, tmp_path / "kohya", "--to", "kohya").out
    assert cli("export", built, tmp_path / "all.parquet", "--to", "parquet").status == 0
    rows = {row["source"]: row for row in parquet.read_table(tmp_path / "all.parquet").to_pylist()}
    assert (rows["2.png"]["reference_sizes"], rows["0.png"]["reference_sizes"]) == ([[64, 64], [32, 128]], [])
    assert rows["2.png"]["reference_latents"] == stored(built)["2.png"]["reference_latents"].ravel().tolist()

    assert cli("preview", built, tmp_path / "page.html").status == 0
    assert (tmp_path / "page.html").read_text().count("data:image/jpeg") == 2 * SAMPLES


def test_a_real_edit_pipeline_encodes_each_caption_with_the_stored_references(edits, out, saved_pipeline):
    folder = str(saved_pipeline("QwenImageEditPlusPipeline"))
    build_edits(edits, out, limit=5, text_encoder=folder)
    (encoder,) = load_text_encoder(TextEncoderOptions(text_encoder=folder))
    samples = samples_of(out, ["caption", "references", "text_hidden", "text_mask"], DropCaption(0.5))
    assert {bool(sample["caption"]) for sample in samples} == {False, True}
    for sample in samples:
        references = [one.permute(1, 2, 0).numpy() for one in sample["references"]]
        (expected,) = encode(encoder, [CaptionsAndReferences([sample["caption"]], references)])
        delivered = sample["text_hidden"][sample["text_mask"]].float()
        np.testing.assert_allclose(delivered, expected["text_hidden"][0], atol=0.03)


def test_a_dataset_without_references_mixes_in_with_none(built, out, tiny_vae):
    build(built.parent / "images", out, size=64, vae=tiny_vae, flip=True)
    for datasets in ([built, out], [out, built]):
        batches = list(Loader(datasets, batch_size=4, transforms=[RandomFlip()]))
        assert sorted(len(batch["references"]) for batch in batches) == [0, 0, 0, 0, 1, 2]
        assert all(len(batch["reference_latents"]) == len(batch["references"]) for batch in batches)


@pytest.mark.parametrize("name", ["references", "reference_latents", "reference_latents_flip"])
def test_a_users_own_encoder_may_have_the_name_of_a_field_of_references(edits, out, name):
    assert not build(edits / "images", out, size=64, encoders=[Own(name)]).needs
    assert not build(out, out.with_name("copy")).needs
    batch = next(iter(Loader(out.with_name("copy"), batch_size=2, transforms=[RandomFlip(), RandomCrop(32)])))
    assert batch[name].tolist() == [[0, 1, 2]] * 2


def test_a_users_own_member_may_be_called_as_that_of_references(tmp_path, out):
    write(tmp_path / "files", {"a.png": picture(0, (64, 64)), "a.references.zip": b"my own"})
    with tarfile.open(tmp_path / "own.tar", "w") as tar:
        for name in ("a.png", "a.references.zip"):
            tar.add(tmp_path / "files" / name, name)
    assert not build(tmp_path / "own.tar", out, source_type="webdataset").needs
    assert not build(out, out.with_name("copy"), size=32).needs
    assert Dataset(out.with_name("copy"))[0]["references"] == b"my own"


def test_a_copy_drops_references_of_which_only_the_latents_are_stored(edits, out, tiny_vae):
    build_edits(edits, out, vae=tiny_vae, image_format="none")
    manifest = build(out, edits / "copy", drop="references")
    assert (manifest.needs, list(manifest.encoders)) == ([], ["latent"])


def test_a_copy_refuses_to_drop_only_the_member_of_the_references(built, out):
    with pytest.raises(OptionError, match=r"pass --drop references$"):
        build(built, out, drop="references.zip")
