"""Contenders that read shards. `kind` is "images" (with captions) or "latents" (with a feature and caption)."""

import io
import os
import warnings
from pathlib import Path

import numpy as np
import torch
from contend import cold_epoch, epochs

BATCH = 64
FIELDS = {"images": ["image", "caption"], "latents": ["latent", "clip_text", "caption"]}
warnings.simplefilter("ignore")


def _timed(make_loader, size_of, cold):
    return cold_epoch(make_loader, size_of) if cold else epochs(make_loader(), size_of)


def ours(dataset, kind, cold=False, batch_size=BATCH, **keywords):
    from shardwriter.loaders import Loader

    return _timed(lambda: Loader(dataset, batch_size, fields=FIELDS[kind], **keywords), lambda b: len(b["key"]), cold)


def _decode(data):
    from torchvision.io import decode_jpeg

    return decode_jpeg(torch.frombuffer(data, dtype=torch.uint8), mode="RGB")


def _webdataset_sample(kind, sample):
    if kind == "images":
        return _decode(sample["jpg"]), sample["txt"].decode()
    latent, text = (np.load(io.BytesIO(sample[name])) for name in ("latent.npy", "clip_text.npy"))
    return latent, text[0], sample["txt"].decode()


def webdataset(urls, kind, workers, cold=False):
    from functools import partial

    import torchvision  # noqa: F401  (so that its import is not timed)
    import webdataset as wds

    def make():
        samples = wds.WebDataset(urls, shardshuffle=100).shuffle(1000).map(partial(_webdataset_sample, kind))
        return torch.utils.data.DataLoader(
            samples.batched(BATCH), batch_size=None, num_workers=workers, persistent_workers=workers > 0
        )

    return _timed(make, lambda batch: len(batch[0]), cold)


def _litdata_item(item):
    return item


def write_litdata(dataset, fields, out):
    """The same samples in litdata's own format, with JPEGs as they are."""
    import litdata
    import webdataset as wds

    cache = litdata.streaming.Cache(out, chunk_bytes="64MB")
    for number, sample in enumerate(wds.WebDataset(sorted(map(str, Path(dataset).glob("*.tar"))), shardshuffle=False)):
        item = {name: torch.from_numpy(np.load(io.BytesIO(sample[f"{name}.npy"]))) for name in fields if name != "jpg"}
        cache[number] = item | {"caption": sample["txt"].decode()} | ({"jpg": sample["jpg"]} if "jpg" in fields else {})
    cache.done()
    cache.merge()


def _litdata_sample(kind, item):
    if kind == "images":
        return _decode(item["jpg"]), item["caption"]
    return item["latent"], item["clip_text"][0], item["caption"]


def litdata(dataset, kind, workers, cold=False):
    from functools import partial

    import litdata as ld
    import torchvision  # noqa: F401

    def make():
        source = ld.streaming.dataset.Dir(path=os.path.abspath("cache"), url=dataset) if "://" in dataset else dataset
        # Its default decodes windows of items again and again under shuffle, at a tenth of the speed.
        samples = ld.StreamingDataset(source, shuffle=True, batch_decode=0, transform=partial(_litdata_sample, kind))
        return ld.StreamingDataLoader(samples, batch_size=BATCH, num_workers=workers, persistent_workers=workers > 0)

    return _timed(make, lambda batch: len(batch[0]), cold)


def dali(dataset, samples):
    from nvidia.dali import fn, pipeline_def

    @pipeline_def(batch_size=BATCH, num_threads=os.cpu_count(), device_id=None)
    def pipeline():
        tars = sorted(map(str, Path(dataset).glob("*.tar")))
        jpegs, captions = fn.readers.webdataset(paths=tars, ext=["jpg", "txt"], random_shuffle=True, initial_fill=1000)
        return fn.decoders.image(jpegs, device="cpu"), captions

    class Epoch:
        pipe = pipeline()

        def __iter__(self):
            for _ in range(samples // BATCH):
                images, captions = self.pipe.run()
                texts = [captions.at(at).tobytes().decode() for at in range(BATCH)]
                yield torch.from_numpy(images.as_array()), texts

    return epochs(Epoch(), lambda batch: len(batch[0]))
