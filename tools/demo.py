"""The main job on a few photos that come with scikit-image. The first run downloads 1 GB of weights."""

import shutil
import sys
from importlib.resources import files
from pathlib import Path

from shardwriter.cli import main
from shardwriter.loaders import DropCaption, Loader, RandomFlip

# All are in the public domain or under CC0.
PHOTOS = {
    "astronaut.png": "an astronaut in an orange suit, in front of a flag",
    "chelsea.png": "a close-up of a tabby cat",
    "coffee.png": "a cup of coffee on a wooden table",
    "rocket.jpg": "a rocket on its launch pad at dusk",
    "camera.png": "a man with a camera on a tripod",
    "hubble_deep_field.jpg": "distant galaxies on a black sky",
}

photos, dataset = Path("demo/photos"), Path("demo/dataset")
photos.mkdir(parents=True, exist_ok=True)
for name, caption in PHOTOS.items():
    if not (photos / name).exists():
        shutil.copyfile(str(files("skimage") / "data" / name), photos / name)
        (photos / name).with_suffix(".txt").write_text(caption)

command = f"build {photos} {dataset} --buckets 512 --clip ViT-B-32:openai --vae stabilityai/sd-vae-ft-mse --flip"
print("$ shardwriter", command, flush=True)
if status := main(command.split()):
    sys.exit(status)

print("\nBatches:")
transforms = [RandomFlip(0.5), DropCaption(0.1)]
for batch in Loader(dataset, batch_size=8, fields=["latent", "clip_text", "caption"], transforms=transforms):
    print(f"  latent {tuple(batch['latent'].shape)}, clip_text {tuple(batch['clip_text'].shape)}, {batch['caption']}")
