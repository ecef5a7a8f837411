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


def from_python(source, each):
    """One build for each of these sets of options."""
    import shardwriter

    for number, options in enumerate(each):
        shardwriter.build(source, f"out{number}", quiet=True, **options)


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
