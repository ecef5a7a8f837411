"""Removed pictures whose names and numbers pass to other samples."""

import io
import tarfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import shardwriter


def picture(shade: int) -> bytes:
    data = io.BytesIO()
    Image.new("RGB", (8, 8), (shade, 0, 0)).save(data, "PNG")
    return data.getvalue()


def write_folder(folder: Path, **shades: int) -> Path:
    folder.mkdir(parents=True)
    for name, shade in shades.items():
        (folder / f"{name}.png").write_bytes(picture(shade))
    return folder


def write_shard(path: Path, shades: list[int]) -> None:
    with tarfile.open(path, "w") as tar:
        for number, shade in enumerate(shades):
            members = {"png": picture(shade), "txt": b"shade %d" % shade, "json": b'{"uid": "u%d"}' % shade}
            for member, data in members.items():
                info = tarfile.TarInfo(f"{number:06}.{member}")
                info.size = len(data)
                tar.addfile(info, io.BytesIO(data))


def listed(dataset: Path, field: str) -> list[str]:
    return sorted(row[field] for row in shardwriter.ls(dataset))


def test_a_merge_names_the_different_file_that_it_leaves_out(tmp_path, caplog):
    shardwriter.build(write_folder(tmp_path / "one/photos", a=1, b=2, c=3), tmp_path / "first")
    shardwriter.remove(tmp_path / "first", ["a.png", "b.png"], on="source")
    other = write_folder(tmp_path / "two/photos", a=4, b=2, d=5)
    shardwriter.build([tmp_path / "first", other], tmp_path / "merged")
    assert listed(tmp_path / "merged", "source") == ["c.png", "d.png"]
    assert "Left out a.png of photos" in caplog.text
    assert "b.png" not in caplog.text


def test_a_removed_picture_stays_hidden_at_the_number_of_a_kept_duplicate(tmp_path):
    shards = write_folder(tmp_path / "shards")
    write_shard(shards / "0.tar", [1, 1, 2, 3])
    shardwriter.index(shards)
    shardwriter.remove(shards, ["000000", "000002"])
    assert listed(shards, "caption") == ["shade 1", "shade 3"]
    write_shard(shards / "0.tar", [4, 2, 3, 5, 6])
    shardwriter.build(shards, tmp_path / "copy", source_type="webdataset")
    shardwriter.index(shards, update=True)
    kept = ["shade 3", "shade 4", "shade 5", "shade 6"]
    assert listed(shards, "caption") == listed(tmp_path / "copy", "caption") == kept


def test_an_id_is_removed_after_its_shard_was_replaced(tmp_path):
    shards = write_folder(tmp_path / "shards")
    write_shard(shards / "0.tar", [1, 2, 3, 4])
    shardwriter.index(shards)
    write_shard(shards / "0.tar", [1, 3, 4])
    shardwriter.index(shards, update=True)
    shardwriter.remove(shards, ["u4"], on="uid")
    assert listed(shards, "caption") == ["shade 1", "shade 3"]


def test_the_old_name_of_a_renamed_sample_is_refused(tmp_path):
    photos, out = write_folder(tmp_path / "photos", a=1, b=2, c=3, twin=3), tmp_path / "out"
    shardwriter.build(photos, out)
    (photos / "a.png").rename(photos / "new.png")
    (photos / "twin.png").unlink()
    shardwriter.build(photos, out, update=True, prune=True)
    with pytest.raises(shardwriter.OptionError, match=r"is now 'new\.png'"):
        shardwriter.remove(out, ["a.png"], on="source")
    shardwriter.remove(out, ["a.png", "new.png", "twin.png"], on="source")
    assert listed(out, "source") == ["b.png", "c.png"]


def test_a_pruned_position_names_the_last_picture_that_had_it(tmp_path):
    rows, out = tmp_path / "rows.parquet", tmp_path / "out"

    def build(*shades: int) -> None:
        images = [picture(shade) for shade in shades]
        pq.write_table(pa.table({"image": images, "caption": [f"shade {shade}" for shade in shades]}), rows)
        shardwriter.build(rows, out, update=out.exists(), prune=out.exists())

    build(1, 2, 3)
    last = next(row["key"] for row in shardwriter.ls(out) if row["caption"] == "shade 3")
    build(1, 3, 2)
    build(1, 3)
    shardwriter.remove(out, [last])
    build(3, 2, 1)
    assert listed(out, "caption") == ["shade 1", "shade 3"]
