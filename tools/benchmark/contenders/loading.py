"""Contenders that read shards. `kind` is "images" (with captions) or "latents" (with a feature and caption)."""

import io
import os
import warnings
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from contend import cold_epoch, epochs

BATCH = 64
FIELDS = {"images": ["image", "caption"], "latents": ["latent", "clip_text", "caption"]}
FIELDS["edits"] = [*FIELDS["images"], "references"]  # which only our loader reads
warnings.simplefilter("ignore")


def _timed(make_loader, size_of, cold):
    return cold_epoch(make_loader, size_of) if cold else epochs(make_loader(), size_of)


def ours(dataset, kind, cold=False, batch_size=BATCH, **keywords):
    from shardwriter.loaders import Loader

    if dataset.startswith("s3://"):
        import s3fs  # noqa: F401  (no contender's imports are timed)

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

    ld.streaming.downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # it has no setting for a server without TLS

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


def spdl(dataset):
    """SPDL has no shard format, so it gets the tars through its own reader and a shuffle buffer."""
    import random

    import simplejpeg
    from spdl.io import iter_tarfile
    from spdl.pipeline import PipelineBuilder
    from webdataset.filters import _shuffle

    def samples():
        tars = sorted(Path(dataset).glob("*.tar"))
        for path in random.sample(tars, len(tars)):
            members = iter_tarfile(path.read_bytes())
            wanted = (bytes(data) for name, data in members if name.endswith((".jpg", ".txt")))
            yield from zip(wanted, wanted)

    def decode(batch):
        images = np.empty((len(batch), 256, 256, 3), np.uint8)
        for (data, _), out in zip(batch, images):
            simplejpeg.decode_jpeg(data, buffer=out)
        return torch.from_numpy(images), [caption.decode() for _, caption in batch]

    class Epoch:
        def __iter__(self):
            from webdataset.filters import _batched

            batches = _batched(_shuffle(samples(), 1000), BATCH, None)
            builder = PipelineBuilder().add_source(batches).pipe(decode, concurrency=os.cpu_count()).add_sink(4)
            pipeline = builder.build(num_threads=os.cpu_count() + 1)
            with pipeline.auto_stop():
                yield from pipeline

    return epochs(Epoch(), lambda batch: len(batch[0]))


def webshart(dataset):
    """It reads in stored order and leaves decoding to the caller, here on one thread per core."""
    from concurrent.futures import ThreadPoolExecutor

    import webshart as library

    folder = os.path.abspath("data")  # it takes a relative path for a name on the hub
    os.mkdir(folder)
    for tar in Path(dataset).glob("*.tar"):
        os.link(tar, Path(folder, tar.name))
    library.MetadataExtractor().extract_metadata(source=folder, destination=folder, max_workers=2)

    class Epoch:
        def __iter__(self):
            entries = iter(library.TarDataLoader(library.discover_dataset(folder), buffer_size=1000))
            jpegs = (entry for entry in entries if entry.path.endswith(".jpg"))
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                while batch := list(islice(jpegs, BATCH)):
                    yield torch.stack(list(pool.map(_decode, [entry.data for entry in batch])))

    return epochs(Epoch(), len)
