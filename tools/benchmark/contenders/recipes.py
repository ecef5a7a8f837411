"""Training recipes through our transforms, and written the usual way under a DataLoader."""

import os
import random
from pathlib import Path

import cv2
import numpy as np
import torch
from contend import epochs
from PIL import Image
from torchvision import transforms

BATCH = 32


def ours(dataset, recipe):
    from shardwriter import loaders as s

    steps = {
        "controlnet": [s.DropCaption(0.1), s.RandomFlip(), s.CannyHint(), s.ToFloat()],
        "imagenet": [s.Resize(256), s.RandomCrop(256), s.ToFloat()],
        "super-resolution": [s.SuperResolution(256, 4, "pil_bicubic"), s.ToFloat()],
    }
    loader = s.Loader(dataset, BATCH, fields=["image", "caption"], transforms=steps[recipe])
    return epochs(loader, lambda batch: len(batch["key"]))


class Usual(torch.utils.data.Dataset):
    def __init__(self, folder, recipe):
        self.paths, self.recipe = sorted(Path(folder).glob("*.jpg")), recipe
        self.signed = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.5, 0.5)])

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, at):
        image, caption = Image.open(self.paths[at]).convert("RGB"), self.paths[at].with_suffix(".txt").read_text()
        if self.recipe == "controlnet":
            image = transforms.RandomHorizontalFlip()(image)
            hint = transforms.ToTensor()(np.dstack([cv2.Canny(np.asarray(image), 100, 200)] * 3))
            return self.signed(image), hint, "" if random.random() < 0.1 else caption
        if self.recipe == "imagenet":
            image = transforms.Resize(256, transforms.InterpolationMode.LANCZOS)(image)
            return self.signed(transforms.RandomCrop(256)(image)), caption
        crop = transforms.RandomCrop(int(min(image.size) * random.uniform(0.5, 1)))(image)
        sharp = Image.fromarray(cv2.resize(np.asarray(crop), (256, 256), interpolation=cv2.INTER_AREA))
        return self.signed(sharp), self.signed(sharp.resize((64, 64), Image.Resampling.BICUBIC)), caption


def usual(folder, recipe):
    cv2.setNumThreads(0)
    loader = torch.utils.data.DataLoader(
        Usual(folder, recipe), BATCH, True, num_workers=os.cpu_count(), persistent_workers=True
    )
    return epochs(loader, lambda batch: len(batch[0]))


def plain_files(folder, batch_size):
    """Files of one size under a DataLoader, with nothing but decoding."""
    from torchvision.io import decode_image

    class Files(Usual):
        def __getitem__(self, at):
            return decode_image(str(self.paths[at]), "RGB"), self.paths[at].with_suffix(".txt").read_text()

    loader = torch.utils.data.DataLoader(
        Files(folder, None), batch_size, True, num_workers=os.cpu_count(), persistent_workers=True
    )
    return epochs(loader, lambda batch: len(batch[0]))
