"""Trains a text-to-image UNet on cached latents. Run again, it resumes from its last checkpoint.

shardwriter build photos/ data/ --buckets 512 --vae stabilityai/sd-vae-ft-mse --clip ViT-B-32:openai --flip
accelerate launch tools/train_text_to_image.py --config run.toml --data data/ --work s3://bucket/run
"""

import argparse
import io
import json

import torch
from accelerate import Accelerator
from diffusers import AutoencoderKL, DDIMScheduler, UNet2DConditionModel
from torchvision.utils import save_image

from shardwriter.config import read_config
from shardwriter.format.manifest import Manifest
from shardwriter.loaders import DropCaption, Loader, RandomCaption, RandomFlip
from shardwriter.storage import open_store, redact

DEFAULTS = {
    "data": "",
    "work": "run",  # a path or an fsspec URL
    "epochs": 10,
    "checkpoint_epochs": 1.0,
    "batch_size": 8,
    "accumulate": 1,
    "learning_rate": 1e-4,
    "width": 128,  # of a new UNet
    "unet": "",  # or a pipeline whose UNet to fine-tune
    "vae": "",  # for sample images; by default the dataset's
    "seed": 0,
    "storage_options": {},
}


def settings() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--config", help="a TOML file of the settings below, which flags override")
    for name, default in DEFAULTS.items():
        parser.add_argument("--" + name.replace("_", "-"), type=json.loads if default == {} else type(default))
    path = parser.parse_args().config
    config = read_config(path) if path else {}
    if unknown := config.keys() - DEFAULTS.keys():
        parser.error(f"{path} has no setting {min(unknown)}")
    parser.set_defaults(**DEFAULTS | config)
    run = parser.parse_args()
    if not run.data:
        parser.error("--data is required")
    return run


def new_unet(width: int, latent_channels: int, text_width: int) -> UNet2DConditionModel:
    return UNet2DConditionModel(
        in_channels=latent_channels,
        out_channels=latent_channels,
        block_out_channels=(width, 2 * width),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        cross_attention_dim=text_width,
        norm_num_groups=min(32, width // 2),
    )


def sd_schedule() -> DDIMScheduler:
    return DDIMScheduler(beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear", clip_sample=False)


def noised(schedule, latents: torch.Tensor, seed: int):
    """Noise from a seed of the step, so that a resumed run draws what an unbroken one would."""
    chance = torch.Generator().manual_seed(seed)
    noise = torch.randn(latents.shape, generator=chance).to(latents.device)
    times = torch.randint(schedule.config.num_train_timesteps, (len(latents),), generator=chance).to(latents.device)
    return schedule.add_noise(latents.float(), noise, times), times, noise


def context(batch: dict) -> torch.Tensor:
    return (batch["text_hidden"] if "text_hidden" in batch else batch["clip_text"][:, None]).float()


@torch.no_grad()
def sample_strip(unet, batch: dict, vae_name: str, latent: dict) -> bytes:
    schedule, text = sd_schedule(), context(batch)[:4]
    schedule.set_timesteps(20)
    latents = torch.randn(batch["latent"][:4].shape, generator=torch.Generator().manual_seed(0)).to(text.device)
    for time in schedule.timesteps:
        latents = schedule.step(unet(latents, time, text).sample, time, latents).prev_sample
    shift, scale = (torch.tensor(latent[name], device=text.device).reshape(-1, 1, 1) for name in ("shift", "scale"))
    images = AutoencoderKL.from_pretrained(vae_name).to(text.device).decode(latents / scale + shift).sample
    save_image(images / 2 + 0.5, file := io.BytesIO(), "png", padding=0)
    return file.getvalue()


def main() -> None:
    run = settings()
    accelerator = Accelerator(gradient_accumulation_steps=run.accumulate, cpu=not torch.accelerator.is_available())
    manifest, work = Manifest.read(open_store(run.data, run.storage_options)), open_store(run.work, run.storage_options)
    # The loader splits the epoch between ranks itself, so it does not go through accelerator.prepare.
    loader = Loader(
        run.data,
        run.batch_size,
        fields=["latent", "text_hidden" if "text_hidden" in manifest.fields else "clip_text"],
        transforms=[RandomCaption(), DropCaption(0.1), RandomFlip(0.5 if "latent_flip" in manifest.fields else 0)],
        seed=run.seed,
        accumulate=run.accumulate,
        device=accelerator.device,
        storage_options=run.storage_options,
    )
    steps_per_epoch = len(loader) // run.accumulate
    steps, checkpoint_every = run.epochs * steps_per_epoch, max(1, round(run.checkpoint_epochs * steps_per_epoch))
    if accelerator.is_main_process:
        public = {name: redact(value) if isinstance(value, str) else value for name, value in vars(run).items()}
        resolved = public | {"storage_options": None, "steps": steps, "checkpoint_every": checkpoint_every}
        work.write("config.json", json.dumps(resolved, indent=1).encode())

    torch.manual_seed(run.seed)
    first = next(iter(loader))  # a peek does not move the loader
    if run.unet:
        unet = UNet2DConditionModel.from_pretrained(run.unet, subfolder="unet").train()
    else:
        unet = new_unet(run.width, first["latent"].shape[1], context(first).shape[-1])
    model, optimizer = accelerator.prepare(unet, torch.optim.AdamW(unet.parameters(), run.learning_rate))
    step, schedule = 0, sd_schedule()
    if work.stat("checkpoint.pt"):
        with work.open("checkpoint.pt") as file:
            saved = torch.load(file, "cpu")
        for name, part in (("unet", unet), ("optimizer", optimizer), ("loader", loader)):
            part.load_state_dict(saved[name])
        step = saved["step"]

    while loader.epoch < run.epochs:
        for at, batch in enumerate(loader):
            with accelerator.accumulate(model):
                seed = hash((run.seed, step, at % run.accumulate, accelerator.process_index))
                noisy, times, noise = noised(schedule, batch["latent"], seed)
                errors = (model(noisy, times, context(batch)).sample - noise).square().mean(dim=(1, 2, 3))
                loss = (errors * ~batch["padding"]).mean()
                accelerator.backward(loss)
                optimizer.step()
                optimizer.zero_grad()
            if not accelerator.sync_gradients:
                continue
            step += 1
            accelerator.print(f"step {step}/{steps} loss {loss.item():.6f}", flush=True)
            if accelerator.is_main_process and (step % checkpoint_every == 0 or step == steps):
                saved = {"unet": unet.state_dict(), "optimizer": optimizer.state_dict(), "loader": loader.state_dict()}
                work.write_with("checkpoint.pt", lambda file: torch.save(saved | {"step": step}, file))  # noqa: B023

    if accelerator.is_main_process:
        latent = manifest.encoders["latent"]
        work.write("samples.png", sample_strip(unet, first, run.vae or latent["model"], latent))
    accelerator.end_training()


if __name__ == "__main__":
    main()
