"""A dataset grows and shrinks in a bucket while it is trained on, all as a user would do it."""

import io
import json
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from helpers import jpeg, tarred, torchrun, write

TRAINING = Path(__file__).with_name("training.py")
SHARDS, PER_SHARD = 4, 21


def upload_like_img2dataset(s3, folder):
    """Beside each tar lie its statistics, and a table that also lists a download that failed."""
    records = {}
    for shard in range(SHARDS):
        rows, members = [], {}
        for position in range(PER_SHARD + 1):
            key, n = f"{shard:05d}{position:04d}", shard * PER_SHARD + position
            failed = position == PER_SHARD
            row = {"caption": f"alt text {n}", "url": f"http://127.0.0.1:{s3.port}/{key}.jpg", "key": key}
            row |= {"status": "failed_to_download" if failed else "success", "error_message": None, "exif": "{}"}
            rows.append(row | {"width": 48, "height": 40, "original_width": 480, "original_height": 400})
            if not failed:
                members[f"{key}.jpg"] = jpeg(n, (48, 40))
                members[f"{key}.json"] = json.dumps(rows[-1], indent=4)
                members[f"{key}.txt"] = row["caption"]
                records[f"{shard:05d}/{key}"] = row
        table = io.BytesIO()
        pq.write_table(pa.Table.from_pylist(rows), table)
        s3.fs.pipe(f"{folder}/{shard:05d}.tar", tarred(members))
        s3.fs.pipe(f"{folder}/{shard:05d}.parquet", table.getvalue())
        s3.fs.pipe(f"{folder}/{shard:05d}_stats.json", json.dumps({"successes": PER_SHARD}).encode())
    return records


def train(dataset, folder, **job):
    """The version that both ranks trained on, and the samples of their epoch."""
    write(folder, {"job.json": json.dumps(job)})
    torchrun(2, TRAINING, dataset, folder)
    ranks = [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(2)]
    ((version, length),) = {(rank["version"], rank["length"]) for rank in ranks}
    assert [len(rank["steps"]) for rank in ranks] == [length, length]
    return version, [sample for rank in ranks for step in rank["steps"] for sample in step if not sample["padding"]]


def test_a_job_finishes_its_epoch_while_a_new_one_trains_on_the_changes(s3, cli, tiny_clip, tmp_path):
    def run(*arguments):
        result = cli(*arguments)
        assert result.status == 0, result.err
        return result.out

    dataset, first = f"{s3.url}/laion", tmp_path / "first"
    records = upload_like_img2dataset(s3, dataset)
    tars = {name: s3.fs.info(name)["ETag"] for name in s3.fs.glob(f"{dataset}/*.tar")}
    scores = {key: n % 10 + 0.5 for n, key in enumerate(records)}
    new_captions = {key: f"a better caption, number {n}" for n, key in enumerate(records)}
    rows = [f'{records[key]["url"]},{scores[key]},"{new_captions[key]}"' for key in records]
    s3.fs.pipe(f"{s3.url}/better.csv", "\n".join(["url,score,caption", *rows]).encode())
    removed = list(records)[3::8][:10]
    write(tmp_path, {"takedown.txt": "\n".join(records[key]["url"] for key in removed)})

    run("index", dataset)
    with ThreadPoolExecutor(1) as background:
        running = background.submit(train, dataset, first, loader={}, pause_after=2)
        try:
            while not running.done() and len(list(first.glob("paused*"))) < 2:
                time.sleep(0.05)
            run("add", dataset, "--clip", tiny_clip, "--precision", "fp32")
            run("add", dataset, "--table", f"{s3.url}/better.csv", "--on", "url", "--replace-captions")
            assert "Hid 10 samples" in run("remove", dataset, tmp_path / "takedown.txt", "--on", "url")
            wanted = {"where": "score > 4", "fields": ["image", "caption", "score", "clip_text"]}
            new_version, new_samples = train(dataset, tmp_path / "second", loader=wanted)
            assert not running.done(), running.result()
        finally:
            (first / "resume").touch()
        old_version, old_samples = running.result()

    assert (old_version, new_version) == (1, 4)
    assert sorted((one["key"], one["caption"]) for one in old_samples) == [
        (key, record["caption"]) for key, record in records.items()
    ]
    assert sorted((one["key"], one["caption"], one["score"]) for one in new_samples) == [
        (key, new_captions[key], scores[key]) for key in records if scores[key] > 4 and key not in removed
    ]
    expected = clip_text_of(tiny_clip, [one["caption"] for one in new_samples])
    assert np.allclose([one["clip_text"] for one in new_samples], expected, atol=2e-3)
    assert tars == {name: s3.fs.info(name)["ETag"] for name in s3.fs.glob(f"{dataset}/**/*.tar")}
    run("verify", dataset)


def clip_text_of(model, captions):
    """From open_clip itself."""
    import open_clip
    import torch

    name = f"local-dir:{model}"
    with torch.no_grad():
        return open_clip.create_model(name).eval().encode_text(open_clip.get_tokenizer(name)(captions))
