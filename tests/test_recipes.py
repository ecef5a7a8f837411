"""The training scripts under tools/, at tiny size on the CPU."""

import json
import re
import subprocess
import sys
from pathlib import Path

import lightning
import pytest
import torch
import transformers
from helpers import build, keys_of, real_photo, torchrun, write
from PIL import Image
from test_encoders import need_hub

from shardwriter.loaders import Loader, RandomFlip

TOOLS = Path(__file__).parent.parent / "tools"


def losses(output):
    return {int(step): float(loss) for step, loss in re.findall(r"(?:step|epoch) (\d+)\S* loss ([\d.]+)", output)}


@pytest.fixture
def text_to_image(full, tiny_vae, tmp_path):
    config = (
        f'data = "{full}"\nvae = "{tiny_vae}"\nwidth = 8\nepochs = 99\nlearning-rate = 0.01\ncheckpoint-epochs = 0.3'
    )
    return [
        TOOLS / "train_text_to_image.py",
        "--config",
        write(tmp_path, {"run.toml": config}) / "run.toml",
        "--batch-size",
        "4",
    ]


def test_text_to_image_killed_and_resumed_gives_the_same_losses(text_to_image, full, s3, tmp_path):
    command = [sys.executable, *text_to_image, "--epochs", "4"]
    unbroken = losses(
        subprocess.run([*command, "--work", tmp_path / "run"], capture_output=True, text=True, check=True).stdout
    )
    assert len(unbroken) == 4 * len(Loader(full, 4))
    values = list(unbroken.values())
    assert sum(values[-10:]) < 0.8 * sum(values[:10])
    strip = Image.open(tmp_path / "run" / "samples.png")
    assert strip.width > 2 * strip.height

    command += ["--work", f"{s3.url}/run", "--storage-options", '{"key": "the-key", "secret": "the-secret"}']
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        next(line for line in process.stdout if line.startswith("step 18/"))
        process.kill()
    resumed = losses(subprocess.run(command, capture_output=True, text=True, check=True).stdout)
    assert 13 < min(resumed) < 30
    assert resumed == {step: loss for step, loss in unbroken.items() if step >= min(resumed)}
    saved = s3.fs.cat(f"{s3.url}/run/config.json")
    assert (json.loads(saved)["epochs"], json.loads(saved)["steps"], b"the-secret" in saved) == (
        4,
        len(unbroken),
        False,
    )


def test_text_to_image_on_two_ranks(text_to_image, full, tmp_path):
    output = torchrun(2, *text_to_image, "--epochs", 1, "--accumulate", 2, "--work", tmp_path / "run")
    assert list(losses(output)) == list(range(1, len(Loader(full, 4, rank=0, world_size=2, accumulate=2)) // 2 + 1))
    assert (tmp_path / "run" / "checkpoint.pt").exists()


@pytest.mark.filterwarnings("ignore")
def test_lightnings_checkpoint_resumes_the_loader(photos, tiny_vae, tiny_clip, tmp_path, out, monkeypatch):
    monkeypatch.syspath_prepend(TOOLS)
    from train_controlnet import Control, Shards
    from train_text_to_image import new_unet

    build(photos, out, size=32, vae=tiny_vae, clip=tiny_clip, flip=True)

    class Watch(lightning.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, number):
            seen.append((batch["key"], batch["hint"].sum().item(), outputs["loss"].item()))

    def fit(resume):
        torch.manual_seed(0)
        saving = lightning.pytorch.callbacks.ModelCheckpoint(
            tmp_path / ("again" if resume else "run"), "{step}", every_n_train_steps=1, save_top_k=-1
        )
        trainer = lightning.Trainer(
            max_epochs=3, callbacks=[Watch(), saving], logger=False, enable_progress_bar=False, accelerator="cpu"
        )
        trainer.fit(Control(new_unet(8, 4, 16)), Shards(out, 3, "clip_text"), ckpt_path=resume)

    seen = []
    fit(None)
    unbroken, loader = seen, Loader(out, 3)
    assert [key for keys, *_ in unbroken for key in keys] == keys_of([*loader, *loader, *loader])
    for step in (1, 4, 6):
        seen = []
        fit(tmp_path / "run" / f"step={step}.ckpt")
        assert seen == unbroken[step:], step


def test_a_contrastive_step_on_two_ranks(photos, tiny_clip, tmp_path, out):
    build(photos, out, size=40)
    settings = ["--model", f"local-dir:{tiny_clip}", "--batch-size", 3, "--epochs", 12, "--out", tmp_path / "clip.pt"]
    seen = losses(torchrun(2, TOOLS / "train_clip.py", out, *settings))
    assert seen[11] < 0.8 * seen[0]
    assert "logit_scale" in torch.load(tmp_path / "clip.pt")


def test_the_repa_recipe_with_the_real_dinov2(tiny_vae, tmp_path, monkeypatch):
    need_hub("facebook/dinov2-small", "config.json")
    model = transformers.AutoModel.from_pretrained("facebook/dinov2-small")
    processor = transformers.AutoImageProcessor.from_pretrained(
        "facebook/dinov2-small", size={"shortest_edge": 224}, do_center_crop=False
    )
    monkeypatch.chdir(write(tmp_path, {"animals/cat/a.png": real_photo("chelsea.png")}))
    write("animals", {"man/b.png": real_photo("camera.png")})
    recipe = re.search(r"^## REPA.*?```python\n(.*?)```", (TOOLS.parent / "docs/recipes.md").read_text(), re.M | re.S)
    exec(recipe[1].replace("stabilityai/sd-vae-ft-mse", str(tiny_vae)), {"Loader": Loader, "RandomFlip": RandomFlip})

    for flip in (0, 1):
        (batch,) = Loader("repa", 2, fields=["image", "dino"], transforms=[RandomFlip(flip)])
        with torch.no_grad():
            expected = model(**processor(batch["image"], return_tensors="pt")).last_hidden_state[:, 1:]
        assert torch.cosine_similarity(batch["dino"].float(), expected, dim=-1).mean() > 0.995
