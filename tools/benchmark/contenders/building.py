"""Contenders that write shards."""

import os
import sys
from pathlib import Path


def command_line(arguments):
    from shardwriter.cli import run

    sys.argv[1:] = map(str, arguments)
    try:
        run()
    except SystemExit as ended:
        assert not ended.code


def img2dataset(photos, size):
    from img2dataset import download

    files = sorted(Path(photos).rglob("*.jpg"))
    rows = [f"{path.as_uri()}\t{path.with_suffix('.txt').read_text()}" for path in files]
    Path("urls.tsv").write_text("\n".join(["url\tcaption", *rows]))
    download(
        "urls.tsv",
        input_format="tsv",
        caption_col="caption",
        output_format="webdataset",
        output_folder="out",
        image_size=size,
        resize_mode="center_crop",
        encode_quality=95,
        processes_count=os.cpu_count(),
        thread_count=4,
        number_sample_per_shard=len(files) // (2 * os.cpu_count()),
        disallowed_header_directives=[],
    )
    assert sum(path.stat().st_size for path in Path("out").glob("*.tar")) > 5000 * len(files)


def python_call(source, **options):
    import shardwriter

    shardwriter.build(source, "out", quiet=True, **options)


def arrays(folder):
    import numpy as np

    import shardwriter

    images = np.load(f"{folder}/images.npy")
    shardwriter.build(({"image": image, "label": n % 10} for n, image in enumerate(images)), "out", quiet=True)


def shard_writer(folder):
    """The script that people write for small images."""
    import numpy as np
    import webdataset

    with webdataset.ShardWriter("%05d.tar", verbose=0) as shards:
        for n, image in enumerate(np.load(f"{folder}/images.npy")):
            shards.write({"__key__": f"{n:06d}", "png": image, "cls": n % 10})


def pillow_script(folder, size, fit="crop", format="jpg"):
    """The obvious script, on every core: Pillow in a pool of processes, and tarfile."""
    import io
    import tarfile
    from concurrent.futures import ProcessPoolExecutor
    from functools import partial

    paths = sorted(path for path in Path(folder).iterdir() if path.suffix != ".txt")
    with ProcessPoolExecutor() as pool, tarfile.open("out.tar", "w") as tar:
        results = pool.map(partial(_with_pillow, size, fit, format), paths, chunksize=max(1, len(paths) // 64))
        for path, image in zip(paths, results):
            caption = path.with_suffix(".txt")
            for suffix, data in ((format, image), ("txt", caption.read_bytes() if caption.exists() else b"")):
                info = tarfile.TarInfo(f"{path.stem}.{suffix}")
                info.size = len(data)
                tar.addfile(info, io.BytesIO(data))


def _with_pillow(size, fit, format, path):
    import io

    from PIL import Image, ImageOps

    image = Image.open(path)
    if size:
        image.draft("RGB", (2 * size, 2 * size))
    image = ImageOps.exif_transpose(image).convert("RGB")
    if size:
        fits = {"crop": ImageOps.fit, "pad": ImageOps.pad, "short-side": ImageOps.cover, "stretch": Image.Image.resize}
        image = fits[fit](image, (size, size), Image.Resampling.LANCZOS)
    image.save(file := io.BytesIO(), format.replace("jpg", "jpeg"), quality=95, compress_level=1)
    return file.getvalue()
