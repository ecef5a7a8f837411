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
from torchvision.io import decode_image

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
    return epochs(_data_loader(Usual(folder, recipe), BATCH), lambda batch: len(batch[0]))


class Files(Usual):
    """Files of one size, with the fastest usual decoder. `recipe` is a function of the image and the caption."""

    def __getitem__(self, at):
        sample = decode_image(str(self.paths[at]), "RGB"), self.paths[at].with_suffix(".txt").read_text()
        return self.recipe(*sample) if self.recipe else sample


def plain_files(folder, batch_size):
    return epochs(_data_loader(Files(folder, None), batch_size), lambda batch: len(batch[0]))


def _one_transform(name):
    """Ours, and the same thing written for a DataLoader."""
    from torchvision.transforms import v2

    from shardwriter import loaders as s

    def of_image(step):
        return lambda image, caption: (step(image), caption)

    def canny(image, caption):
        edges = cv2.Canny(np.ascontiguousarray(image.permute(1, 2, 0)), 100, 200)
        return image, torch.from_numpy(edges).expand(3, -1, -1), caption

    def shuffled(image, caption):
        return image, ", ".join(random.sample(tags := caption.split(","), len(tags)))

    if name == "Tokenize":
        import open_clip

        tokenizer = open_clip.get_tokenizer("ViT-B-32")
        return [s.Tokenize(tokenizer)], lambda image, caption: (image, tokenizer(caption)[0])
    augment = v2.Compose([v2.RandomResizedCrop(224), v2.ColorJitter(0.1, 0.1)])
    return {
        "RandomFlip": ([s.RandomFlip()], of_image(v2.RandomHorizontalFlip())),
        "Resize": ([s.Resize(128)], of_image(v2.Resize(128, v2.InterpolationMode.BICUBIC))),
        "CenterCrop": ([s.CenterCrop(224)], of_image(v2.CenterCrop(224))),
        "RandomCrop": ([s.RandomCrop(224)], of_image(v2.RandomCrop(224))),
        "ToFloat": ([s.ToFloat()], of_image(lambda image: image / 127.5 - 1)),
        "CannyHint": ([s.CannyHint()], canny),
        "captions": ([s.RandomCaption(), s.ShuffleTags(), s.Affix("a "), s.DropCaption()], shuffled),
        "torchvision": ([augment], of_image(augment)),
    }[name]


def transform(name, dataset=None, folder=None):
    from shardwriter.loaders import Loader

    steps, function = _one_transform(name)
    if dataset:
        return epochs(Loader(dataset, 64, fields=["image", "caption"], transforms=steps), lambda one: len(one["key"]))
    return epochs(_data_loader(Files(folder, function), 64), lambda batch: len(batch[0]))


def our_dataset(dataset, batch_size):
    from shardwriter.loaders import Dataset

    samples = Dataset(dataset, fields=["image", "caption"])
    return epochs(_data_loader(samples, batch_size), lambda batch: len(batch["key"]))


def _data_loader(samples, batch_size):
    cv2.setNumThreads(0)
    return torch.utils.data.DataLoader(samples, batch_size, True, num_workers=os.cpu_count(), persistent_workers=True)
