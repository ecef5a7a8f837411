"""Masks, sidecars, labels and splits, laid out as other tools leave them. Advice in messages is followed."""

import json
import random
import re

import numpy as np
import pytest
from helpers import build, column, encoded, jpeg, rejects, stored, tarred, write, zipped
from PIL import Image

from shardwriter.errors import BuildError, NotFoundError, OptionError
from shardwriter.format.sample import user_metadata
from shardwriter.options import BuildOptions
from shardwriter.sources import find_sources
from shardwriter.sources.trees.file_count import FileCount
from shardwriter.storage import open_store

PHOTO = jpeg(0)
USUAL_NOTES = ("images without a", "images with several", "more occurrences")


def grey(level):
    return Image.new("L", (64, 48), level)


def photos(*paths):
    return dict.fromkeys(paths, PHOTO)


def notes(manifest):
    return {note: count for note, count in manifest.notes.items() if not note.startswith(USUAL_NOTES)}


def levels(dataset, name="mask"):
    return {path: int(np.mean(pixels)) for path, pixels in column(dataset, name).items()}


def classes(dataset):
    names = json.loads((dataset / "manifest.json").read_text())["class_names"]
    return {path: names[label] if label >= 0 else None for path, label in column(dataset, "label").items()}


@pytest.fixture
def made(tmp_path, monkeypatch):
    """Writes files in the current folder."""
    monkeypatch.chdir(tmp_path)
    return lambda contents: write(tmp_path, contents)


@pytest.fixture
def concept(made):
    made(photos("in/a.jpg", "in/b.jpg") | {"in/a-masklabel.png": grey(10), "in/b-masklabel.png": grey(20)})


def test_onetrainers_masks_are_no_samples(concept, out):
    assert notes(build("in", out)) == {"masks skipped that --mask '*-masklabel' would store": 2}
    assert sorted(stored(out)) == ["a.jpg", "b.jpg"]


@pytest.mark.parametrize("source", ["in", "in/*.jpg"])
@pytest.mark.parametrize("mask", ["in", "./in/", "link", "*-masklabel", "in/*-masklabel.png"])
def test_masks_beside_their_images(concept, tmp_path, out, source, mask):
    (tmp_path / "link").symlink_to("in")
    assert notes(build(source, out, mask=mask)) == {}
    assert levels(out) == {"a.jpg": 10, "b.jpg": 20}


def test_an_image_is_never_its_own_mask(made, out):
    made(photos("in/a.jpg") | {"in/a_mask.png": grey(10), "t.csv": "file_name,same\na.jpg,a.jpg"})
    with pytest.raises(OptionError, match=r"the images themselves.*--mask '\*_mask.png'"):
        build("in", out, mask="in")
    with pytest.raises(OptionError, match="its own mask"):
        build("in", out, mask="same", captions="t.csv")
    assert notes(build("in", out / "all")) == {
        "images named like another's mask, which --mask '*_mask' would pair with it": 1
    }
    for number, pattern in enumerate(["*_mask.png", "*_mask"]):
        build("in", out / str(number), mask=pattern)
        assert levels(out / str(number)) == {"a.jpg": 10}


def test_masks_in_an_archive_and_without_an_image(made, out):
    mask = encoded(grey(10), "PNG")
    contents = photos("set/images/a.jpg") | {"set/masks/a.png": mask, "set/masks/z.png": mask, "set/masks/x.xml": ""}
    made({"set.zip": zipped(contents)})
    assert notes(build("set.zip", out, mask="set/masks")) == {"masks without an image": 1, "other files skipped": 1}
    assert levels(out) == {"set/images/a.jpg": 10}


def test_a_mask_that_could_be_of_two_images_or_one_of_two(made, tmp_path, out):
    made(photos("in/cat/a.jpg", "in/dog/a.jpg") | {"in/masks/a.png": grey(10)})
    with pytest.raises(OptionError, match="could go with cat/a.jpg or dog/a.jpg: give it the same subfolders"):
        build("in", out, mask="in/masks")
    made({"in/masks/cat/a.png": grey(20), "in/masks/dog/a.png": grey(30), "in/masks/dog/a.bmp": grey(40)})
    with pytest.raises(OptionError, match="dog/a.jpg could go with .*: remove one"):
        build("in", out, mask="in/masks")
    (tmp_path / "in/masks/dog/a.bmp").unlink()
    assert notes(build("in", out, mask="in/masks")) == {"masks without an image": 1}
    assert levels(out) == {"cat/a.jpg": 20, "dog/a.jpg": 30}


def test_files_that_a_table_names_in_another_column_are_no_samples(made, out):
    table = "file_name,text,hint_file_name,first_file_name\na.jpg,one,hints/a.png,a.jpg\nb.jpg,two,hints/b.png,a.jpg"
    made(
        photos("in/a.jpg", "in/b.jpg")
        | {"in/hints/a.png": grey(1), "in/hints/b.png": grey(2), "in/metadata.csv": table}
    )
    assert notes(build("in", out / "plain")) == {
        "images skipped that --mask or --conditioning hint_file_name would store": 2
    }
    assert sorted(stored(out / "plain")) == ["a.jpg", "b.jpg"]
    for name in ("hint_file_name", "hint"):
        assert notes(build("in", out / name, conditioning=name)) == {}
        assert levels(out / name, "conditioning") == {"a.jpg": 1, "b.jpg": 2}


@pytest.mark.parametrize("missing", ["a.jpg", "b.jpg"])
def test_an_image_does_not_stand_in_for_a_missing_file_of_its_name(made, out, missing):
    table = f"file_name,hint_path\na.jpg,hints/x.jpg\nb.jpg,hints/{missing}"
    made(photos("in/a.jpg", "in/b.jpg", "in/hints/x.jpg") | {"in/metadata.csv": table})
    build("in", out, conditioning="hint_path")
    assert (list(stored(out)), rejects(out)["b.jpg"]["reason"]) == (["a.jpg"], "no conditioning")


def test_in_a_chain_of_edits_an_image_is_both_a_sample_and_conditioning(made, out):
    made({f"in/{n}.png": grey(n) for n in range(3)} | {"t.csv": "file_name,before\n1.png,0.png\n2.png,1.png"})
    build("in", out, captions="t.csv", conditioning="before")
    assert levels(out, "conditioning") == {"1.png": 0, "2.png": 1}


def test_every_file_is_accounted_for(made, out):
    others = {"a.txt": "one", "a.TXT": "two", "b.jpg.txt": "own", "b.txt": "shared", "z.txt": "", "z.json": "{}"}
    others |= {"captions.txt": "b.jpg\tlisted", "x.zip": ""}
    made({f"in/{name}": data for name, data in (photos("a.jpg", "b.jpg") | others).items()})
    assert notes(build("in", out, captions="in/captions.txt")) == {
        "sidecars passed over for another of the same image": 2,
        "caption files without an image": 1,
        "other files skipped": 1,
        "archives skipped": 1,
    }
    assert column(out, "captions") == {"a.jpg": ["one"], "b.jpg": ["listed", "own"]}


def test_a_file_that_is_not_accounted_for_stops_the_build(made, out, monkeypatch):
    made(photos("in/a.jpg") | {"in/notes.md": ""})
    monkeypatch.setattr(FileCount, "skip", lambda *_: None)
    with pytest.raises(BuildError, match="2 files, but 1 images.*notes.md is none of them"):
        build("in", out)


def test_the_files_of_any_tree_add_up_and_no_image_gets_anothers_companions(tmp_path):
    """Each file holds its own path. A tree may be refused, but never because its files do not add up."""
    chance, listed = random.Random(0), 0
    folders = ["", "", "train/", "val/", "masks/", "masks/train/", "text/", "text/train/"]
    ends = [".jpg", ".jpg", ".png", ".txt", ".TXT", ".jpg.txt", "-masklabel.png", "_mask.png", ".xml"]
    choices = {
        "mask": [None, None, "masks", "*_mask.png", "*-masklabel"],
        "conditioning": [None, None, None, "masks"],
        "captions": [None, "none", "text", "t.csv"],
    }
    for number in range(300):
        paths = {chance.choice(folders) + chance.choice("ab") + chance.choice(ends) for _ in range(20)}
        table = "file_name,text,mask_file_name\na.jpg,a,b.png"
        contents = {path: path for path in sorted(paths)} | {chance.choice(["t.csv", "metadata.csv"]): table}
        archive = write(tmp_path, {f"{number}.zip": zipped(contents)}) / f"{number}.zip"
        options = BuildOptions.parse({name: chance.choice(values) for name, values in choices.items()})
        try:
            records = find_sources(archive, options, open_store(tmp_path / "out"))[0].open(options).records()
        except (OptionError, NotFoundError):
            continue
        listed += 1
        for record in records:
            content = record.load()
            companions = [*content.captions, *(member.decode() for member in content.members.values())]
            assert record.path not in companions
            assert {path.rpartition("/")[2][0] for path in companions} <= {record.path.rpartition("/")[2][0]}
    assert listed > 100


def test_a_caption_appended_to_a_tar_replaces_the_earlier_one(made, out):
    made({"in.tar": tarred([("a.jpg", PHOTO), ("a.txt", "old"), ("a.txt", "new")])})
    assert notes(build("in.tar", out, source_type="tar")) == {"sidecars passed over for another of the same image": 1}
    assert column(out, "caption") == {"a.jpg": "new"}


@pytest.mark.parametrize(("per", "count"), [("auto", 1), ("line", 2), ("file", 1)])
def test_paragraphs_are_one_caption(made, out, per, count):
    made(photos("in/a.jpg") | {"in/a.txt": "A fox.\r\n \r\nIt is red.\r\n"})
    build("in", out, caption_per=per)
    assert len(stored(out)["a.jpg"]["captions"]) == count


BIRDS = photos("images/x/a.jpg", "images/y/a.jpg") | {"text/x/a.txt": "one\ntwo", "text/y/a.json": '{"caption": "why"}'}


@pytest.mark.parametrize(
    ("source", "folder"), [("birds/images", "birds/text"), ("birds", "birds/text"), ("birds.tgz", "birds/text")]
)
def test_captions_in_a_folder_of_their_own(made, out, source, folder):
    contents = {f"birds/{name}": data for name, data in (BIRDS | {"text/x/gone.txt": "lost"}).items()}
    made(contents | {"birds.tgz": tarred(contents, "gz")})
    assert [(note[:30], n) for note, n in notes(build(source, out, captions=folder)).items()] == [
        ("caption files without an image", 1)
    ]
    assert {path[-7:]: one for path, one in column(out, "captions").items()} == {
        "x/a.jpg": ["one", "two"],
        "y/a.jpg": ["why"],
    }


def test_an_update_follows_a_folder_of_captions(made, out):
    made(BIRDS)
    build("images", out, captions="text")
    made({"text/x/a.txt": "changed"})
    build("images", out, update=True)
    assert column(out, "caption")["x/a.jpg"] == "changed"


def test_captions_and_tables_on_a_remote_store(made, s3, tmp_path, out):
    made(BIRDS | {"repo/in.zip": zipped(photos("a.jpg")), "repo/metadata.csv": "file_name,text\na.jpg,listed"})
    s3.fs.put(f"{tmp_path}/", f"{s3.url}/data", recursive=True)
    build(f"{s3.url}/data/images", out / "folder", captions=f"{s3.url}/data/text")
    assert column(out / "folder", "caption") == {"x/a.jpg": "one", "y/a.jpg": "why"}
    build(f"{s3.url}/data/repo/in.zip", out / "zip")
    assert column(out / "zip", "caption") == {"a.jpg": "listed"}


def test_a_folder_of_captions_that_gives_none(made, out):
    made(photos("in/a.jpg") | {"wrong/b.txt": "b", "tables/t.csv": "a.jpg,listed"})
    with pytest.raises(OptionError, match="wrong matches no image: it has 'b.txt'"):
        build("in", out, captions="wrong")
    with pytest.raises(OptionError, match="pass the file itself"):
        build("in", out, captions="tables")
    build("in", out, captions=["tables/t.csv", "in"])
    assert column(out, "caption") == {"a.jpg": "listed"}


def test_json_sidecars(made, out):
    first = {"caption": "a fox", "tags": "fur", "geoData": {"latitude": 1}, "more": [{"GPSLatitude": 2, "iso": 3}]}
    made(photos("in/a.jpg", "in/b.jpg") | {"in/a.json": json.dumps(first), "in/b.txt": "text"})
    made({"in/b.jpg.json": '\ufeff{"tags": "ears", "category": "a site"}'})
    assert notes(build("in", out / "usual")) == {}
    assert {
        path: (one["captions"], one["label"], user_metadata(one)) for path, one in stored(out / "usual").items()
    } == {
        "a.jpg": (["a fox"], -1, {"tags": "fur", "more": [{"iso": 3}]}),
        "b.jpg": (["text"], -1, {"tags": "ears", "category": "a site"}),
    }
    build("in", out / "named", caption_column="tags", label_column="category")
    assert column(out / "named", "captions") == {"a.jpg": ["fur"], "b.jpg": ["ears", "text"]}
    assert classes(out / "named") == {"a.jpg": None, "b.jpg": "a site"}


def test_labels_in_json_sidecars_give_way_to_class_folders(made, out):
    made(photos("in/x/a.jpg", "in/x/b.jpg", "in/y/c.jpg"))
    made({"in/x/a.json": '{"label": "fox"}', "in/x/b.json": '{"label": " ant"}'})
    assert build("in/x", out / "flat").class_names == ["ant", "fox"]
    assert build("in", out / "folders").class_names == ["x", "y"]
    assert user_metadata(stored(out / "folders")["x/a.jpg"]) == {"label": "fox"}


def test_a_json_sidecar_that_is_not_json(made, out):
    made(photos("in/a.jpg", "in/b.jpg") | {"in/a.json": "{broken"})
    build("in", out / "some")
    assert re.search("a.json is not JSON.*--captions none", rejects(out / "some")["a.jpg"]["detail"])
    assert build("in", out / "all", captions="none").samples == 2


@pytest.mark.parametrize("with_statistics", [True, False])
def test_img2datasets_files(made, out, with_statistics):
    for key in ("000000000", "000010000"):
        record = {"caption": "alt", "key": key, "status": "success", "exif": '{"GPS": 1}', "similarity": 0.3}
        record |= {"original_width": 640, "original_height": 480}
        made(
            {
                f"dl/{key[:5]}/{key}.{end}": data
                for end, data in {"jpg": PHOTO, "txt": "alt", "json": json.dumps(record)}.items()
            }
        )
    if with_statistics:
        made({"dl/00000_stats.json": "{}"} | photos("dl/00000/added.jpg"))
    assert build("dl", out).class_names == []
    sample = stored(out)["00001/000010000.jpg"]
    assert (sample["captions"], sample["original_width"], user_metadata(sample)) == (["alt"], 640, {"similarity": 0.3})


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        (["0/0.jpg", "1/10.jpg", "9/9.jpg"], ["0", "1", "9"]),
        (["00000/00000_00000.jpg", "00001/00001_00000.jpg"], ["00000", "00001"]),
        (["00000/00999.jpg", "01000/01234.jpg"], []),
        (["00000/img00000000.jpg", "00001/img00001000.jpg"], []),
        (["a/abbey/1.jpg", "a/alley/1.jpg", "b/bakery/shop/1.jpg"], ["a/abbey", "a/alley", "b/bakery/shop"]),
    ],
)
def test_which_folders_are_classes(made, out, paths, expected):
    made(photos(*(f"in/{path}" for path in paths)))
    assert build("in", out / "auto").class_names == expected
    assert build("in", out / "asked", labels="folders").class_names == sorted({path.split("/")[0] for path in paths})


def test_classes_made_of_subfolders(made, out):
    made(photos("in/bird/owl/1.jpg", "in/bird/hen/1.jpg", "in/fish/eel/1.jpg"))
    assert notes(build("in", out / "auto")) == {
        "classes made of subfolders, which --labels subfolders would tell apart": 1
    }
    assert build("in", out / "deep", labels="subfolders").class_names == ["bird/hen", "bird/owl", "fish/eel"]


@pytest.mark.parametrize(
    ("tars", "expected"),
    [
        ({"000": "a", "001": "b"}, {"a": None, "b": None}),
        ({"000": "000/a", "001": "001/b"}, {"a": None, "b": None}),
        ({"part-0": "cat/a", "part-1": "dog/b"}, {"a": "cat", "b": "dog"}),
        ({"cat_0": "a", "cat_1": "b", "dog_0": "c"}, {"a": "cat", "b": "cat", "c": "dog"}),
        ({"train-0": "a", "train-1": "b", "val-0": "c"}, {"a": None, "b": None}),
    ],
)
def test_the_numbers_of_tars_are_no_classes(made, out, tars, expected):
    made({f"in/{name}.tar": tarred({f"{path}.jpg": PHOTO}) for name, path in tars.items()})
    build("in", out, source_type="tar")
    assert {path[-5]: name for path, name in classes(out).items()} == expected


def test_labels_from_folders_overrule_a_tables(made, out):
    made(photos("in/x/a.jpg", "in/y/b.jpg") | {"in/metadata.csv": "file_name,label\nx/a.jpg,fox"})
    assert build("in", out, labels="folders").class_names == ["x", "y"]


def test_kohyas_folders_as_classes(made, out):
    made(photos("in/3_red fox/a.jpg", "in/1_red fox/b.jpg", "in/2_ant/20240115_shoot/c.jpg"))
    build("in", out, source_type="kohya", labels="folders")
    assert sorted((name, stored(out)[path]["repeats"]) for path, name in classes(out).items()) == [
        ("ant", 2),
        ("red fox", 1),
        ("red fox", 3),
    ]


@pytest.mark.parametrize("name", ["20240115_shoot", "2024_trip", "4000000000_fox"])
def test_a_date_is_no_number_of_repeats(made, tmp_path, out, name):
    made(photos(f"in/{name}/a.jpg"))
    with pytest.raises(OptionError, match=f"more than 1,000 times.* as in 1_{name}$"):
        build("in", out, source_type="kohya")
    (tmp_path / "in" / name).rename(tmp_path / "in" / f"1_{name}")
    assert build("in", out, source_type="kohya").samples == 1


@pytest.fixture
def splits(made):
    made(photos("in/train/0.jpg", "in/val/0.jpg", "in/val/1.jpg"))


@pytest.mark.parametrize("split", ["train", "val"])
@pytest.mark.parametrize(
    "tables",
    [
        lambda split: {"t.csv": f"file_name,caption\n0.jpg,of {split}"},
        lambda _: {"t.csv": "file_name,caption,split\n0.jpg,of train,train\n0.jpg,of val,validation"},
        lambda _: {f"captions_{name}.csv": f"file_name,caption\n0.jpg,of {name}" for name in ("train", "val")},
    ],
)
def test_a_name_that_each_split_has(splits, made, out, split, tables):
    made(tables(split))
    build("in", out, captions=list(tables(split)), split=split)
    assert stored(out)[f"{split}/0.jpg"]["captions"] == [f"of {split}"]


@pytest.mark.parametrize(("table", "image"), [("val.csv", "0.jpg"), ("t.csv", "1.jpg")])
def test_a_table_for_another_split_is_a_slip(splits, made, out, table, image):
    made({table: f"file_name,caption\n{image},of val"})
    with pytest.raises(OptionError, match="only images outside the split train.*pass --split val"):
        build("in", out, captions=table)
    build("in", out, captions=table, split="val")
    assert column(out, "caption")[f"val/{image}"] == "of val"


@pytest.mark.parametrize("table", ["file_name,label\n0.jpg,fox", "id,camera\n1,x"])
def test_the_table_of_another_split_decides_nothing(made, out, table):
    made(photos("in/train/x/0.jpg", "in/train/y/0.jpg", "in/test/0.jpg") | {"in/test/metadata.csv": table})
    assert build("in", out).class_names == ["x", "y"]


@pytest.mark.parametrize("source", ["repo", "repo/images.zip"])
def test_a_table_beside_an_archive(made, out, source):
    made({"repo/images.zip": zipped(photos("a.jpg")), "repo/metadata.jsonl": '{"file_name": "a.jpg", "text": "a fox"}'})
    build(source, out)
    assert column(out, "caption") == {"a.jpg": "a fox"}


@pytest.mark.parametrize("table", ["file_name,text\nz.jpg,other", "id,price\n1,2"])
def test_an_unrelated_table_beside_an_archive(made, out, table):
    made({"images.zip": zipped(photos("a.jpg")), "metadata.csv": table})
    assert notes(build("images.zip", out)) == {"tables beside the archive that name none of its images": 1}


def test_a_table_inside_an_archive(made, out):
    made({"in.zip": zipped(photos("images/a.jpg") | {"notes/captions.tsv": "a.jpg\ta fox"})})
    assert notes(build("in.zip", out, captions="notes/captions.tsv")) == {}
    assert column(out, "caption") == {"images/a.jpg": "a fox"}


@pytest.mark.parametrize(
    ("given", "labels", "vectors"),
    [
        (["7", "2"], [7, 2], [None, None]),
        ([7.0, 2.0], [7, 2], [None, None]),
        (["fox", "ant"], [1, 0], [None, None]),
        ([[1.0, 0.5], ["0", "1.5"]], [-1, -1], [[1.0, 0.5], [0.0, 1.5]]),
    ],
)
def test_stylegans_labels(made, out, given, labels, vectors):
    paths = ["00000/a.jpg", "00001/b.jpg"]
    made(
        photos(*(f"in/{path}" for path in paths)) | {"in/dataset.json": json.dumps({"labels": list(zip(paths, given))})}
    )
    build("in", out)
    assert [stored(out)[path]["label"] for path in paths] == labels
    assert [user_metadata(stored(out)[path]).get("labels") for path in paths] == vectors
