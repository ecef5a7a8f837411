"""A program with settings of its own that uses shardwriter as a library, and prints which of them changed.

Arguments: "strict" or "lax", a source folder, and a folder to work in.
"""

import csv
import ctypes
import gc
import json
import logging
import os
import platform
import random
import signal
import sys
import threading
import warnings
from pathlib import Path

# What other libraries do when they are imported is not ours to prevent.
import cv2
import numpy as np
import torch
import torchvision  # noqa: F401
import webdataset
from PIL import Image, ImageFile, PngImagePlugin

libc = ctypes.CDLL(None)
libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]


def maps_large_blocks():
    """glibc marks a block that has a mapping of its own in the word before it."""
    if platform.libc_ver()[0] != "glibc":
        return None
    block = libc.malloc(1 << 30)
    mapped = bool(ctypes.c_size_t.from_address(block - 8).value & 2)
    libc.free(block)
    return mapped


def quick_settings():
    return {
        "pixels": Image.MAX_IMAGE_PIXELS,
        "text": (PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY),
        "truncated": ImageFile.LOAD_TRUNCATED_IMAGES,
        "csv": csv.field_size_limit(),
        "warnings": list(warnings.filters),
        "logging.disable": logging.root.manager.disable,
    }


def settings():
    loggers = logging.root, logging.getLogger("shardwriter")
    return quick_settings() | {
        "formats": [dict(registry) for registry in (Image.OPEN, Image.SAVE, Image.EXTENSION)],
        "allocator": maps_large_blocks(),
        "loggers": [(logger.level, list(logger.handlers), logger.propagate) for logger in loggers],
        "threads": (cv2.getNumThreads(), torch.get_num_threads()),
        "environment": dict(os.environ),
        "gc": (gc.get_threshold(), gc.isenabled()),
        "signals": signal.getsignal(signal.SIGINT),
        "random": (random.getstate(), np.random.get_state()[1].tobytes(), torch.get_rng_state().numpy().tobytes()),
        "webdataset": (dict(webdataset.gopen_schemes),),
    }


def compare(now):
    changed.update(name for name, value in now.items() if value != before[name])


def compare_on_a_new_thread():
    thread = threading.Thread(target=lambda: compare(settings()))
    thread.start()
    thread.join()


def at_every_call(frame, event, argument):
    """This sees a setting that is changed for a moment and put back."""
    if event == "call":
        compare(quick_settings())


class Watching:
    """An encoder, so that it is called in the middle of the build."""

    name, fields, reads, identity, chunk_size = "zero", ("zero",), "pixels", {}, 2

    def prepare(self, item, notes):
        return np.zeros(1)

    def encode(self, prepared):
        compare_on_a_new_thread()
        return [{"zero": one} for one in prepared]


manner, source, folder = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])
if manner == "strict":
    Image.MAX_IMAGE_PIXELS = PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY = 100
    csv.field_size_limit(10)
    warnings.filterwarnings("error", module="PIL")
else:
    Image.MAX_IMAGE_PIXELS = None
    PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY = 1 << 40
    ImageFile.LOAD_TRUNCATED_IMAGES = True
    csv.field_size_limit(1 << 30)
cv2.setNumThreads(3)
torch.set_num_threads(3)
before, changed = settings(), set()

import shardwriter  # noqa: E402
from shardwriter.cli import main  # noqa: E402
from shardwriter.loaders import Loader  # noqa: E402

compare(settings())
threading.setprofile(at_every_call)
sys.setprofile(at_every_call)
shardwriter.build(source, folder / "out", size=64, max_rejects=1)
sys.setprofile(None)
threading.setprofile(None)
shardwriter.build(folder / "out", folder / "watched", encoders=[Watching()])
for _ in Loader(folder / "out", 2):
    compare_on_a_new_thread()
main(["export", str(folder / "out"), str(folder / "kohya"), "--to", "kohya"])
main(["preview", str(folder / "out"), str(folder / "page.html")])
compare(settings())
print(json.dumps(sorted(changed)))
