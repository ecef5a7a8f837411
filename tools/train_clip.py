"""Trains an open_clip model with the contrastive loss across ranks.

shardwriter build photos/ data/ --size 256
torchrun --nproc-per-node 2 tools/train_clip.py data/ --model ViT-B-32
"""

import argparse
import os

import open_clip
import torch
import torch.distributed as distributed
from torchvision.transforms import v2

from shardwriter.loaders import Loader, RandomCaption, Tokenize

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("data")
parser.add_argument("--model", default="ViT-B-32")
parser.add_argument("--epochs", type=int, default=1)
parser.add_argument("--batch-size", type=int, default=64)
parser.add_argument("--learning-rate", type=float, default=5e-4)
parser.add_argument("--out", default="clip.pt")
run = parser.parse_args()
if "RANK" not in os.environ:
    parser.error("start this with torchrun")

device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
rank, world_size = distributed.get_rank(), distributed.get_world_size()

torch.manual_seed(0)
clip = open_clip.create_model(run.model, device=device).train()
model = torch.nn.parallel.DistributedDataParallel(clip)
optimizer = torch.optim.AdamW(model.parameters(), run.learning_rate)
contrast = open_clip.ClipLoss(rank=rank, world_size=world_size, gather_with_grad=device.type == "cuda")

config = clip.visual.preprocess_cfg
normalise = v2.Compose([v2.ToDtype(torch.float32, scale=True), v2.Normalize(config["mean"], config["std"])])
loader = Loader(
    run.data,
    run.batch_size,
    fields=["image"],
    transforms=[
        v2.RandomResizedCrop(config["size"], (0.9, 1)),
        RandomCaption(),
        Tokenize(open_clip.get_tokenizer(run.model)),
    ],
    drop_last=True,  # the loss gathers every rank's features, so batches must be of one size
    device=device,
)

for epoch in range(run.epochs):
    total = 0.0
    for batch in loader:
        loss = contrast(*model(normalise(batch["image"]), batch["input_ids"])[:3])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total += loss.item()
    if rank == 0:
        print(f"epoch {epoch} loss {total / len(loader):.4f}", flush=True)

if rank == 0:
    torch.save(clip.state_dict(), run.out)
distributed.destroy_process_group()
