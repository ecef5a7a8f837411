"""The scripts that people would write instead. None has an index, a checksum or a way to resume."""

from pathlib import Path


def shard_writer(folder):
    """The script that people write for small images."""
    import numpy as np
    import webdataset

    with webdataset.ShardWriter("%05d.tar", verbose=0) as shards:
        for n, image in enumerate(np.load(f"{folder}/images.npy")):
            shards.write({"__key__": f"{n:06d}", "png": image, "cls": n % 10})


def pillow(folder, size, fit="crop", format="jpg", filter="lanczos"):
    """The obvious script, on every core: Pillow in a pool of processes, and tarfile."""
    import io
    import tarfile
    from concurrent.futures import ProcessPoolExecutor
    from functools import partial

    paths = sorted(path for path in Path(folder).iterdir() if path.suffix != ".txt")
    with ProcessPoolExecutor() as pool, tarfile.open("out.tar", "w") as tar:
        results = pool.map(partial(_with_pillow, size, fit, format, filter), paths, chunksize=max(1, len(paths) // 64))
        for path, image in zip(paths, results):
            caption = path.with_suffix(".txt")
            for suffix, data in ((format, image), ("txt", caption.read_bytes() if caption.exists() else b"")):
                info = tarfile.TarInfo(f"{path.stem}.{suffix}")
                info.size = len(data)
                tar.addfile(info, io.BytesIO(data))


def _with_pillow(size, fit, format, filter, path):
    import io

    from PIL import Image, ImageOps

    image = Image.open(path)
    if size:
        image.draft("RGB", (2 * size, 2 * size))
    image = ImageOps.exif_transpose(image).convert("RGB")
    if size:
        fits = {"crop": ImageOps.fit, "pad": ImageOps.pad, "short-side": ImageOps.cover, "stretch": Image.Image.resize}
        image = fits[fit](image, (size, size), Image.Resampling[filter.upper().replace("AREA", "BOX")])
    image.save(file := io.BytesIO(), format.replace("jpg", "jpeg"), quality=95, compress_level=1)
    return file.getvalue()


def with_model(folder, size, clip=None, vae=None, text_encoder=None):
    """The library's own example in float32, over batches of files."""
    import numpy as np
    import torch
    from PIL import Image, ImageOps

    if clip:
        import open_clip

        model, preprocess = open_clip.create_model_from_pretrained("ViT-B-32-quickgelu", "openai")
        tokenizer = open_clip.get_tokenizer("ViT-B-32")
    elif vae:
        from diffusers import AutoencoderKL

        model = AutoencoderKL.from_pretrained(vae)
    else:
        from transformers import AutoTokenizer, T5EncoderModel

        model, tokenizer = T5EncoderModel.from_pretrained(text_encoder), AutoTokenizer.from_pretrained(text_encoder)
    paths, batch_size = sorted(Path(folder).glob("*.jpg")), 32 if clip else 1 if vae else 4
    torch.set_grad_enabled(False)
    for start in range(0, len(paths), batch_size):
        some = paths[start : start + batch_size]
        images = [
            ImageOps.fit(Image.open(path).convert("RGB"), (size, size), Image.Resampling.LANCZOS) for path in some
        ]
        captions = [path.with_suffix(".txt").read_text() for path in some]
        if clip:
            outputs = (
                model.encode_image(torch.stack(list(map(preprocess, images)))),
                model.encode_text(tokenizer(captions)),
            )
        elif vae:
            outputs = [
                model.encode(torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2) / 127.5 - 1).latent_dist.mean
            ]
        else:
            outputs = [model(**tokenizer(captions, padding="max_length", max_length=512, return_tensors="pt"))[0]]
        for path, image, *arrays in zip(some, images, *outputs):
            image.save(path.name, quality=95)
            np.savez(path.stem, *(one.half().numpy() for one in arrays))


def reshard(folder):
    import webdataset

    with webdataset.ShardWriter("%05d.tar", maxsize=256e6, encoder=False, verbose=0) as shards:
        for sample in webdataset.WebDataset(sorted(map(str, Path(folder).glob("*.tar"))), shardshuffle=False):
            shards.write(sample)


def _members(folder, *suffixes):
    import tarfile

    for path in sorted(Path(folder).glob("*.tar")):
        with tarfile.open(path) as tar:
            yield from ((one, tar.extractfile(one).read()) for one in tar if one.name.endswith(suffixes))


def unpack(folder):
    for member, data in _members(folder, ".jpg", ".txt"):
        Path(member.name).write_bytes(data)


def list_sizes(folder):
    """What an index needs: where each image is, and its size."""
    import io
    import json

    from PIL import Image

    rows = [(one.name, one.offset_data, Image.open(io.BytesIO(data)).size) for one, data in _members(folder, ".jpg")]
    Path("index.json").write_text(json.dumps(rows))


def png_zip(folder):
    import io
    import zipfile

    from PIL import Image

    with zipfile.ZipFile("out.zip", "w") as archive:
        for member, data in _members(folder, ".jpg"):
            Image.open(io.BytesIO(data)).save(file := io.BytesIO(), "PNG", compress_level=0)
            archive.writestr(member.name + ".png", file.getvalue())


def sha256(folder):
    import hashlib

    for path in Path(folder).glob("*.tar"):
        with open(path, "rb") as file:
            hashlib.file_digest(file, "sha256")


def from_s3(url, then, **arguments):
    import s3fs

    s3fs.S3FileSystem(config_kwargs={"max_pool_connections": 64}).get(url, "downloaded", recursive=True)
    globals()[then]("downloaded", **arguments)


def to_s3(folder, size, url):
    import s3fs

    pillow(folder, size)
    s3fs.S3FileSystem().put_file("out.tar", f"{url}.tar")
