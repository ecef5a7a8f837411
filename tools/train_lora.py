"""Trains a LoRA for FLUX.2 klein by flow matching, on cached latents and text. Run again, it resumes.

MODEL=black-forest-labs/FLUX.2-klein-base-4B
shardwriter build photos/ data/ --resolutions 512,768,1024 --vae $MODEL --text-encoder $MODEL --caption-prefix ohwx
accelerate launch tools/train_lora.py data/ --model $MODEL --work run/

A dataset that was built with --reference makes it an edit model. Load the result with `load_lora_weights("run/")`.
"""

import argparse
import json

import safetensors.torch
import torch
from accelerate import Accelerator
from diffusers import Flux2Transformer2DModel
from diffusers.pipelines.flux2.pipeline_flux2_klein import compute_empirical_mu
from diffusers.training_utils import cast_training_params
from peft import LoraConfig, get_peft_model_state_dict, set_peft_model_state_dict

import shardwriter
from shardwriter.loaders import DropCaption, Loader, RandomCaption, RandomFlip
from shardwriter.storage import open_store

ATTENTION_LAYERS = ["to_q", "to_k", "to_v", "to_out.0", "to_qkv_mlp_proj"]
REFERENCE_SPACING = 10  # The model expects the references at 10, 20 and so on along the first axis of its positions.


def settings() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--model", required=True, help="the pipeline that the dataset was encoded with")
    parser.add_argument("--work", default="run", help="a path or an fsspec URL for the checkpoint and the LoRA")
    parser.add_argument("--batch-size", type=batch_sizes, default=1, help="N, or RESOLUTION=N,...")
    parser.add_argument("--accumulate", type=int, default=1)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--checkpoint-steps", type=int, default=100)
    parser.add_argument("--rank", type=int, default=16, help="of the LoRA")
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    parser.add_argument("--caption-dropout", type=float, default=0.1)
    parser.add_argument("--regularisation-weight", type=float, default=1.0)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--storage-options", type=json.loads)
    return parser.parse_args()


def batch_sizes(text: str) -> int | dict[int, int]:
    if "=" not in text:
        return int(text)
    pairs = (pair.split("=") for pair in text.split(","))
    return {int(resolution): int(size) for resolution, size in pairs}


def open_loader(run: argparse.Namespace, device: torch.device) -> Loader:
    stored = shardwriter.info(run.data, storage_options=run.storage_options).fields
    references = ["reference_latents"] if "reference_latents" in stored else []
    flips = [RandomFlip()] if "latent_flip" in stored else []
    return Loader(
        run.data,
        run.batch_size,
        fields=["latent", "text_hidden", "regularisation", *references],
        transforms=[RandomCaption(), DropCaption(run.caption_dropout), *flips],
        align_ranks=True,
        seed=run.seed,
        accumulate=run.accumulate,
        device=device,
        storage_options=run.storage_options,
    )


def with_lora(name: str, rank: int, device: torch.device) -> Flux2Transformer2DModel:
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    transformer = Flux2Transformer2DModel.from_pretrained(name, subfolder="transformer", torch_dtype=dtype)
    if transformer.config.guidance_embeds:
        raise SystemExit(f"{name} takes a guidance scale, which this script does not give: use a FLUX.2 klein model")
    transformer.requires_grad_(False)
    transformer.add_adapter(LoraConfig(r=rank, lora_alpha=rank, target_modules=ATTENTION_LAYERS))
    cast_training_params(transformer, torch.float32)  # Small updates would vanish in bfloat16.
    transformer.enable_gradient_checkpointing()
    return transformer.to(device).train()


def tokens(latents: torch.Tensor) -> torch.Tensor:
    """From N×C×h×w to N×hw×C. A cached latent is normalised already, and has its 2×2 patches as channels."""
    return latents.flatten(2).transpose(1, 2)


def positions(picture: int, height: int, width: int, length: int) -> torch.Tensor:
    """Each token has four coordinates: its picture, its row and column there, and its place in the text."""
    return torch.cartesian_prod(torch.tensor([picture]), *map(torch.arange, (height, width, length)))


def model_inputs(batch: dict, noisy: torch.Tensor, sigmas: torch.Tensor, dtype: torch.dtype) -> dict:
    """As the pipeline gives them. The references follow the image in one sequence, and have no noise."""
    pictures, text = [noisy, *batch.get("reference_latents", [])], batch["text_hidden"]
    places = [positions(number * REFERENCE_SPACING, *one.shape[2:], 1) for number, one in enumerate(pictures)]
    return {
        "hidden_states": torch.cat([tokens(one).to(dtype) for one in pictures], dim=1),
        "img_ids": torch.cat(places).to(noisy.device),
        "encoder_hidden_states": text.to(dtype),
        "txt_ids": positions(0, 1, 1, text.shape[1]).to(noisy.device),
        "timestep": sigmas,
    }


def noised(latents: torch.Tensor, seed: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """A point on the line from each latent to noise, how far along that is, and the velocity to predict there.

    The seed is that of the step, so that a resumed run draws what an unbroken one would.
    """
    generator = torch.Generator().manual_seed(seed)
    noise = torch.randn(latents.shape, generator=generator).to(latents.device)
    # The levels are logit-normal. A larger image gets more noise, by the shift of the pipeline's finest schedule.
    shift = compute_empirical_mu(latents[0, 0].numel(), num_steps=200)
    sigmas = torch.sigmoid(torch.randn(len(latents), generator=generator) + shift).to(latents.device)
    return torch.lerp(latents, noise, sigmas.view(-1, 1, 1, 1)), sigmas, noise - latents


def loss_of(model, batch: dict, seed: int, dtype: torch.dtype, regularisation_weight: float) -> torch.Tensor:
    noisy, sigmas, velocity = noised(batch["latent"].float(), seed)
    target = tokens(velocity)
    predicted = model(**model_inputs(batch, noisy, sigmas, dtype)).sample[:, : target.shape[1]]
    errors = (predicted.float() - target).square().mean(dim=(1, 2))
    weights = torch.where(batch["regularisation"], regularisation_weight, 1.0) * ~batch["padding"]
    return (errors * weights).mean()


def main() -> None:
    run = settings()
    accelerator = Accelerator(gradient_accumulation_steps=run.accumulate, cpu=not torch.accelerator.is_available())
    # The loader splits the epoch between ranks itself, so it does not go through accelerator.prepare.
    loader, work = open_loader(run, accelerator.device), open_store(run.work, run.storage_options)
    steps = run.epochs * len(loader) // run.accumulate

    torch.manual_seed(run.seed)
    transformer = with_lora(run.model, run.rank, accelerator.device)
    trained = [parameter for parameter in transformer.parameters() if parameter.requires_grad]
    model, optimizer = accelerator.prepare(transformer, torch.optim.AdamW(trained, run.learning_rate))
    step = 0
    if work.stat("checkpoint.pt"):
        with work.open("checkpoint.pt") as file:
            saved = torch.load(file, "cpu")
        set_peft_model_state_dict(transformer, saved["lora"])
        optimizer.load_state_dict(saved["optimizer"])
        loader.load_state_dict(saved["loader"])
        step = saved["step"]

    def save() -> None:
        lora = get_peft_model_state_dict(transformer)
        for_pipeline = {f"transformer.{name}": weight for name, weight in lora.items()}
        work.write("pytorch_lora_weights.safetensors", safetensors.torch.save(for_pipeline))
        state = {"lora": lora, "optimizer": optimizer.state_dict(), "loader": loader.state_dict(), "step": step}
        work.write_with("checkpoint.pt", lambda file: torch.save(state, file))

    while loader.epoch < run.epochs:
        for at, batch in enumerate(loader):
            with accelerator.accumulate(model):
                seed = hash((run.seed, step, at % run.accumulate, accelerator.process_index))
                loss = loss_of(model, batch, seed, transformer.dtype, run.regularisation_weight)
                accelerator.backward(loss)
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(trained, 1.0)
                optimizer.step()
                optimizer.zero_grad()
            if not accelerator.sync_gradients:
                continue
            step += 1
            accelerator.print(f"step {step}/{steps} loss {loss.item():.6f}", flush=True)
            if accelerator.is_main_process and (step % run.checkpoint_steps == 0 or loader.epoch == run.epochs):
                save()
    accelerator.end_training()


if __name__ == "__main__":
    main()
