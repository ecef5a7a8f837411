"""Trains a ControlNet on Canny edges with Lightning, whose own checkpoints resume the loader mid-epoch.

shardwriter build photos/ data/ --buckets 512 --flip --vae PIPELINE --text-encoder PIPELINE
python tools/train_controlnet.py data/ --unet PIPELINE [--resume run/last.ckpt]
"""

import argparse

import lightning
import torch
from diffusers import ControlNetModel, UNet2DConditionModel
from lightning.pytorch.callbacks import ModelCheckpoint
from train_text_to_image import context, noised, sd_schedule

from shardwriter.loaders import CannyHint, DropCaption, Loader, RandomFlip, ToFloat


class Shards(lightning.LightningDataModule):
    def __init__(self, data: str, batch_size: int, text_field: str = "text_hidden") -> None:
        super().__init__()
        self.data, self.batch_size, self.text_field = data, batch_size, text_field

    def train_dataloader(self) -> Loader:
        # Lightning saves and loads the state of any loader that has state_dict and load_state_dict.
        return Loader(
            self.data,
            self.batch_size,
            fields=["latent", "hint", self.text_field],
            transforms=[DropCaption(0.1), RandomFlip(0.5), CannyHint(100, 200), ToFloat()],
            accumulate=self.trainer.accumulate_grad_batches,
        )


class Control(lightning.LightningModule):
    def __init__(self, unet: UNet2DConditionModel) -> None:
        super().__init__()
        self.unet, self.schedule = unet.requires_grad_(False), sd_schedule()
        self.controlnet = ControlNetModel.from_unet(unet)

    def training_step(self, batch: dict, number: int) -> torch.Tensor:
        seed = hash((self.current_epoch, number, self.global_rank))
        noisy, times, noise = noised(self.schedule, batch["latent"], seed)
        down, middle = self.controlnet(noisy, times, context(batch), batch["hint"], return_dict=False)
        residuals = {"down_block_additional_residuals": down, "mid_block_additional_residual": middle}
        errors = (self.unet(noisy, times, context(batch), **residuals).sample - noise).square().mean(dim=(1, 2, 3))
        loss = (errors * ~batch["padding"]).mean()
        self.log("loss", loss, prog_bar=True, batch_size=len(errors))
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.controlnet.parameters(), 1e-5)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--unet", required=True, help="a pipeline's hub id or folder")
    parser.add_argument("--text-field", default="text_hidden", choices=("text_hidden", "clip_text"))
    parser.add_argument("--work", default="run")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--checkpoint-steps", type=int, default=500)
    parser.add_argument("--resume", metavar="CHECKPOINT")
    run = parser.parse_args()

    checkpoints = ModelCheckpoint(run.work, every_n_train_steps=run.checkpoint_steps, save_last=True)
    trainer = lightning.Trainer(max_epochs=run.epochs, default_root_dir=run.work, callbacks=[checkpoints])
    model = Control(UNet2DConditionModel.from_pretrained(run.unet, subfolder="unet"))
    trainer.fit(model, Shards(run.data, run.batch_size, run.text_field), ckpt_path=run.resume)
