"""tools/train_lora.py, on a tiny FLUX.2 klein. Random weights learn little, so the real pipeline is the judge."""

import copy
import subprocess
import sys

import pytest
import torch
from helpers import build, picture, torchrun, write
from PIL import Image
from test_recipes import TOOLS, losses

from shardwriter.loaders import Loader

SCRIPT = TOOLS / "train_lora.py"
BATCH_SIZES = {64: 4, 96: 3, 128: 2}
BATCH_SIZE_FLAG = "--batch-size=64=4,96=3,128=2"
TOKENS = 48
CLOSE = {"rtol": 0.01, "atol": 0.01}  # The cache has 16 bits.


@pytest.fixture(scope="module")
def klein(saved_pipeline):
    return saved_pipeline("Flux2KleinPipeline")


@pytest.fixture
def pipeline(klein):
    from diffusers import Flux2KleinPipeline

    loaded = Flux2KleinPipeline.from_pretrained(klein)
    loaded.set_progress_bar_config(disable=True)
    return loaded


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(TOOLS)
    import train_lora

    return train_lora


def cached(klein, source, **options):
    dataset = source.parent / "data"
    models = {"vae": klein, "text_encoder": klein, "text_length": TOKENS, "precision": "fp32"}
    build(source, dataset, resolutions=list(BATCH_SIZES), bucket_step=16, flip=True, **models, **options)
    return dataset


@pytest.fixture(scope="module")
def subject(klein, tmp_path_factory):
    folder = tmp_path_factory.mktemp("subject")
    for n in range(3):
        write(folder / "photos", {f"{n}.png": picture(n, (128, 128 + 32 * (n % 2))), f"{n}.txt": "cat, photo, far"})
    write(folder / "reg", {f"1_cat/{n}.png": picture(9 + n, (128, 128)) for n in range(2)})
    options = {"caption_prefix": "ohwx", "caption_variants": 2, "regularisation": folder / "reg"}
    return cached(klein, folder / "photos", **options)


@pytest.fixture(scope="module")
def edits(klein, tmp_path_factory):
    """Each sample has one reference of its own shape, and the first has a second one of another."""
    folder = tmp_path_factory.mktemp("edits")
    for n in range(3):
        write(folder, {f"after/{n}.png": picture(n, (128, 128)), f"after/{n}.txt": f"a dog {n}"})
        write(folder, {f"before/{n}_0.png": picture(5 + n, (128, 128))})
    write(folder, {"before/0_1.png": picture(8, (80, 160))})
    return cached(klein, folder / "after", reference=folder / "before")


def train(script, monkeypatch, capsys, *arguments):
    monkeypatch.setattr(sys, "argv", [str(one) for one in (SCRIPT, *arguments)])
    capsys.readouterr()
    script.main()
    return losses(capsys.readouterr().out)


def as_image(pixels):
    return Image.fromarray(pixels.permute(1, 2, 0).numpy())


def test_the_model_gets_what_the_pipeline_gives_it(script, pipeline, edits, subject):
    calls = []
    pipeline.transformer.register_forward_pre_hook(lambda _, __, given: calls.append(given), with_kwargs=True)
    batches = [*Loader(edits, 1, resolutions=[128]), *Loader(subject, 1, resolutions=[96])][:5]
    assert {len(batch.get("references", [])) for batch in batches} == {0, 1, 2}
    for batch in batches:
        pixels = batch["image"] / 127.5 - 1
        with torch.no_grad():
            torch.testing.assert_close(batch["latent"].float(), pipeline._encode_vae_image(pixels, None), **CLOSE)

        noisy, sigmas, _ = script.noised(batch["latent"].float(), seed=0)
        references = [as_image(one[0]) for one in batch.get("references", [])] or None
        height, width = pixels.shape[2:]
        sampling = {"sigmas": sigmas.tolist(), "num_inference_steps": 1, "guidance_scale": 1.0}
        sampling |= {"max_sequence_length": TOKENS, "output_type": "latent"}
        pipeline(references, batch["caption"], height, width, latents=noisy, **sampling)
        ours, theirs = script.model_inputs(batch, noisy, sigmas, torch.float32), calls.pop()
        for name in ("img_ids", "txt_ids"):
            assert torch.equal(ours[name], theirs[name][0])
        for name in ("hidden_states", "encoder_hidden_states", "timestep"):
            torch.testing.assert_close(ours[name], theirs[name], **CLOSE)


def test_the_target_is_what_takes_the_scheduler_to_the_image(script, pipeline):
    latents = torch.randn(1, 16, 4, 6, generator=torch.Generator().manual_seed(1))
    noisy, sigmas, velocity = script.noised(latents, seed=0)
    scheduler = pipeline.scheduler
    scheduler.set_timesteps(sigmas=sigmas.tolist())
    torch.testing.assert_close(scheduler.step(velocity, scheduler.timesteps[0], noisy).prev_sample, latents)


def test_regularisation_is_weighted_and_padding_does_not_count(script, pipeline, subject):
    batch = next(batch for batch in Loader(subject, 8) if len(set(batch["regularisation"].tolist())) == 2)

    def loss(weight, **changes):
        with torch.no_grad():
            return script.loss_of(pipeline.transformer, batch | changes, 0, torch.float32, weight).item()

    assert loss(0.0) == loss(1.0, padding=batch["regularisation"]) < loss(1.0)
    assert loss(0.5) == pytest.approx((loss(0.0) + loss(1.0)) / 2)


def test_a_killed_run_resumes_to_the_same_losses(script, klein, subject, tmp_path, monkeypatch, capsys):
    settings = [subject, "--model", klein, BATCH_SIZE_FLAG, "--checkpoint-steps=2", "--accumulate=2"]
    settings += ["--learning-rate=0.01", "--caption-dropout=0.3", "--regularisation-weight=0.5"]
    endless = [sys.executable, SCRIPT, *settings, "--epochs=9999", "--work", tmp_path / "killed"]
    with subprocess.Popen(endless, stdout=subprocess.PIPE, text=True) as process:
        next(line for line in process.stdout if line.startswith("step 3/"))
        process.kill()

    saved_at = torch.load(tmp_path / "killed/checkpoint.pt")["step"]
    steps_per_epoch = len(Loader(subject, BATCH_SIZES, accumulate=2, align_ranks=True)) // 2
    epochs = saved_at // steps_per_epoch + 2
    settings.append(f"--epochs={epochs}")
    resumed = train(script, monkeypatch, capsys, *settings, "--work", tmp_path / "killed")
    unbroken = train(script, monkeypatch, capsys, *settings, "--work", tmp_path / "unbroken")
    assert len(unbroken) == epochs * steps_per_epoch
    assert resumed == {step: loss for step, loss in unbroken.items() if step > saved_at}
    name = "pytorch_lora_weights.safetensors"
    assert (tmp_path / "killed" / name).read_bytes() == (tmp_path / "unbroken" / name).read_bytes()


def test_an_edit_model_learns_and_the_pipeline_loads_it(script, klein, pipeline, edits, tmp_path, monkeypatch, capsys):
    settings = [edits, "--model", klein, BATCH_SIZE_FLAG, "--epochs=10", "--learning-rate=0.02", "--rank=4"]
    train(script, monkeypatch, capsys, *settings, "--work", tmp_path)
    trained = script.with_lora(klein, 4, torch.device("cpu"))
    script.set_peft_model_state_dict(trained, torch.load(tmp_path / "checkpoint.pt")["lora"])
    untrained = copy.deepcopy(pipeline.transformer)
    pipeline.load_lora_weights(tmp_path)

    batches = list(
        Loader(edits, 3, resolutions=[64], fields=["latent", "text_hidden", "reference_latents", "regularisation"])
    )
    with torch.no_grad():
        before, after, loaded = (
            sum(script.loss_of(model, batch, 0, torch.float32, 1.0).item() for batch in batches)
            for model in (untrained, trained, pipeline.transformer)
        )
    assert loaded == pytest.approx(after) and after < 0.99 * before


def test_two_ranks_take_the_same_steps(klein, edits, tmp_path):
    output = torchrun(2, SCRIPT, edits, "--model", klein, BATCH_SIZE_FLAG, "--epochs", 1, "--work", tmp_path)
    assert len(losses(output)) == len(Loader(edits, BATCH_SIZES, rank=0, world_size=2, align_ranks=True))
    assert torch.load(tmp_path / "checkpoint.pt")["loader"]
