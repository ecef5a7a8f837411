"""Files of labels, and lists of class names."""

import pytest
from helpers import build, column, jpeg, rejects, write

from shardwriter.errors import OptionError

NAMES = ["a.jpg", "b.jpg", "c.jpg"]


@pytest.fixture
def labelled(tmp_path, out):
    """Gives each image's class: its name, or else its number."""
    write(tmp_path / "in", dict.fromkeys(NAMES, jpeg(0)))

    def run(labels, class_names=None, **options):
        write(tmp_path, {"labels": labels, "names": class_names or ""})
        if class_names:
            options["class_names"] = tmp_path / "names"
        names = build(tmp_path / "in", out, labels=tmp_path / "labels", **options).class_names
        return [names[label] if names else label for _, label in sorted(column(out, "label").items())]

    return run


def lines(*labels, gap=" "):
    return "".join(f"{name}{gap}{label}\n" for name, label in zip(NAMES, labels))


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (
            lines("n01000000\t0\t0\t31\t31", "n01000001\t0\t0\t3\t3", "n01000000\t1\t1\t3\t3", gap="\t"),
            ["n01000000", "n01000001", "n01000000"],
        ),
        (lines("red fox,0.1,0.2,3,4", "ant,0,0,3,3", "ant,1,1,3,3", gap=","), ["red fox", "ant", "ant"]),
        ("file,label\n" + lines("x 1 2 3 4 ", "y 1 2 3 4 y 5 6 7 8", "x 4 3 2 1", gap=","), ["x", "y", "x"]),
        (lines("Boeing 737", "Audi A4 2012", "707-320"), ["Boeing 737", "Audi A4 2012", "707-320"]),
        (lines("2.0", "1.000000000000000000e+00", "0E+00", gap=","), [2, 1, 0]),
        ("# image class\n" + lines(2, -1, 0), [2, -1, 0]),
        (lines('"fox, red"', '"ant"', "ant,", gap=","), ["fox, red", "ant", "ant"]),
        ('{"a.jpg": 1, "b.jpg": 0, "c.jpg": 1}', [1, 0, 1]),
        ('[["a.jpg", "x"], ["b.jpg", "y"], ["c.jpg", "x"]]', ["x", "y", "x"]),
        (
            "".join(f'{{"file": "{n}", "label": "{c}"}}\n' for n, c in zip(NAMES, ["cat", " cat ", "ant"])),
            ["cat", "cat", "ant"],
        ),
        ("".join(f'{{"file": "{n}", "label": {c}}}\n' for n, c in zip(NAMES, ['"7"', 7, '"2"'])), [7, 7, 2]),
    ],
)
def test_the_class_in_a_file_of_labels(labelled, labels, expected):
    assert labelled(labels) == expected


@pytest.mark.parametrize(
    "labels", [lines("3 1 1", "4 1 2", "3 2 2"), lines("3,x", "4,y", "3,z", gap=","), "a 3 1\nb 4 1\nc 3 2"]
)
def test_other_fields_never_become_part_of_a_class(labelled, labels):
    with pytest.raises(OptionError, match="several fields.*--label-column 2"):
        labelled(labels)
    assert labelled(labels, label_column="2") == [3, 4, 3]


def test_boxes_of_two_classes_are_refused(labelled):
    with pytest.raises(OptionError, match="row 1 .*an image has one class"):
        labelled("file,label\na.jpg,x 1 2 3 4 y 1 2 3 4")


def test_a_file_without_labels(labelled):
    table = "file,kind\n" + lines("x", "y", "x", gap=",")
    with pytest.raises(OptionError, match="has no labels.*--label-column"):
        labelled(table)
    assert labelled(table, label_column="kind") == ["x", "y", "x"]


def test_the_columns_of_labels_and_of_captions_are_in_different_files(labelled, tmp_path, out):
    captions = write(tmp_path, {"t.csv": "file,words\na.jpg,a fox"}) / "t.csv"
    table = "file,kind\n" + lines("x", "y", "x", gap=",")
    assert labelled(table, label_column="kind", captions=captions, caption_column="words") == ["x", "y", "x"]
    assert column(out, "caption")["a.jpg"] == "a fox"


@pytest.mark.parametrize(
    ("first", "class_names"),
    [
        (0, "fox\nant\nowl"),
        (1, "fox\nant\nowl"),
        (0, "fox 0\nant 1\nowl 2"),
        (1, "owl\t3\nfox\t1\nant\t2"),
        (1, "1 fox\n2 ant\n3 owl"),
        (0, 'My classes,\n,\nid,name\n0,"fox"\n1,ant\n2,owl\n,\n'),
        (0, '"label";"id"\n"fox";"0"\n"ant";"1"\n"owl";"2"'),
        (0, "label,name,remarks\n0.0,fox,x\n1.0,ant,\n2.0,owl,y"),
        (0, '["fox", "ant", "owl"]'),
        (0, '{"2": "owl", "0": "fox", "1": "ant"}'),
        (1, '{"owl": 3, "fox": 1, "ant": 2}'),
    ],
)
def test_lists_of_class_names(labelled, first, class_names):
    assert labelled(lines(first, first + 1, first + 2), class_names) == ["fox", "ant", "owl"]


def test_names_that_end_in_numbers_stay_whole(labelled):
    assert labelled(lines(0, 1, 2), "type 1\ntype 2\ntype 3") == ["type 1", "type 2", "type 3"]


def test_a_number_that_a_list_of_ids_lacks_is_not_taken_for_a_place(labelled, out):
    assert labelled(lines(0, 1, 2), "1 fox\n2 ant") == ["fox", "ant"]
    assert rejects(out)["a.jpg"]["reason"] == "unknown class"


@pytest.mark.parametrize(
    ("class_names", "told", "mended"),
    [
        ("name\nfox\nant", "may be a header.*'0 name'", "0 name\n1 fox\n2 ant"),
        ("id,name\n0,name\n1,fox\n2,ant,red", "has 2 columns.*quotes", 'id,name\n0,name\n1,fox\n2,"ant"'),
        ("0 name\n1 fox\nant", "'ant' is not one", "0 name\n1 fox\n2 ant"),
        ("0 name\n1 fox\n1 ant", "calls 1 both 'fox' and 'ant'", "0 name\n1 fox\n2 ant"),
    ],
)
def test_a_doubtful_list_of_names(labelled, class_names, told, mended):
    with pytest.raises(OptionError, match=told):
        labelled(lines(0, 1, 2), class_names)
    assert labelled(lines(0, 1, 2), mended) == ["name", "fox", "ant"]


@pytest.mark.parametrize(
    ("folders", "class_names", "expected"),
    [
        (["001.Fox", "002.Ant"], "1 001.Fox\n2 002.Ant", ["001.Fox", "002.Ant"]),
        (["b/beach", "a/abbey"], "/b/beach 0\n/a/abbey 1", ["/b/beach", "/a/abbey"]),
        (["1", "2"], "fox\nant", ["fox", "ant"]),
        (["01", "02"], "fox\nant", ["fox", "ant"]),
        (["4 wheeler", "3 wheeler"], "4 wheeler\n3 wheeler", ["4 wheeler", "3 wheeler"]),
    ],
)
def test_lists_name_class_folders(tmp_path, out, folders, class_names, expected):
    write(tmp_path, {f"in/{folder}/a.jpg": jpeg(0) for folder in folders} | {"names": class_names})
    assert build(tmp_path / "in", out, class_names=tmp_path / "names").class_names == expected
    assert column(out, "label") == {f"{folder}/a.jpg": label for label, folder in enumerate(folders)}


@pytest.mark.parametrize("option", ["labels", "class_names"])
def test_a_folder_is_no_list(photos, out, option):
    with pytest.raises(OptionError, match="is a folder: pass the file in it"):
        build(photos, out, **{option: photos})


def test_a_stream_whose_labels_count_from_one(tmp_path, out):
    samples = [{"image": jpeg(0), "label": label} for label in (1, 2)]
    write(tmp_path, {"names": "fox\nant", "numbered": "1 fox\n2 ant"})
    with pytest.raises(OptionError, match="may count from 1.*'1 fox'"):
        build(samples, out / "shifted", class_names=tmp_path / "names")
    assert build(samples, out / "right", class_names=tmp_path / "numbered").class_names == ["fox", "ant"]
    assert column(out / "right", "label") == {"0": 0, "1": 1}


@pytest.mark.parametrize("option", ["classes", "positions"])
@pytest.mark.parametrize("numbers", ["0-999999999", ",".join(["0-900000"] * 6)])
def test_a_huge_range_is_refused(photos, out, option, numbers):
    with pytest.raises(OptionError, match=f"--{option} holds more than [15],000,000 numbers"):
        build(photos, out, **{option: numbers})
