"""Runs each command of the table in docs/sources.md on a small imitation of that dataset's layout."""

import json
import re
import shlex
from pathlib import Path

import pytest
from helpers import jpeg, stored, tarred, write, zipped

PAGE = (Path(__file__).parent.parent / "docs" / "sources.md").read_text()
COMMANDS = dict(re.findall(r"^\| (.+?) \| `(shardwriter build .+)` \|$", PAGE, re.MULTILINE))
FOX, OWL = jpeg(0), jpeg(1)
# Each imitation has the images 1 and 2, with these captions or classes.
BOTH = [(1, "a red fox"), (2, "an owl, awake")]
CAPTIONED = [(["a red fox"], None), (["an owl, awake"], None)]


def images(pattern):
    return {pattern.format(1): FOX, pattern.format(2): OWL}


def lines(pattern):
    return "".join(pattern.format(n=n, text=text) + "\n" for n, text in BOTH)


def each(row):
    return [row(n, text) for n, text in BOTH]


def turns(text):
    return [{"from": "human", "value": "<image>\nDescribe it."}, {"from": "gpt", "value": text}]


IMITATIONS = {
    "COCO captions": {
        "train2017.zip": zipped(images("train2017/0{}.jpg")),
        "annotations/captions_train2017.json": {
            "images": each(lambda n, _: {"id": n, "file_name": f"0{n}.jpg"}),
            "annotations": each(lambda n, text: {"image_id": n, "caption": text}),
        },
    },
    "COCO, Karpathy's split": images("train2014/COCO_{}.jpg")
    | {
        "dataset_coco.json": {
            "dataset": "coco",
            "images": each(
                lambda n, text: {
                    "filepath": "train2014",
                    "filename": f"COCO_{n}.jpg",
                    "split": "restval",
                    "sentences": [{"raw": text, "tokens": text.split()}],
                }
            ),
        }
    },
    "Flickr8k": images("Images/{}_ab.jpg") | {"Flickr8k.token.txt": lines("{n}_ab.jpg#0\t{text}")},
    "Flickr30k": images("flickr30k_images/{}.jpg")
    | {"results.csv": "image_name| comment_number| comment\n" + lines("{n}.jpg| 0| {text}")},
    "TextCaps": images("train_images/a{}.jpg")
    | {
        "TextCaps_0.1_train.json": {
            "dataset_name": "textcaps",
            "data": each(lambda n, text: {"image_id": f"a{n}", "image_path": f"train/a{n}.jpg", "caption_str": text}),
        }
    },
    "Visual Genome's regions": images("VG_100K/{}.jpg")
    | {"region_descriptions.json": each(lambda n, text: {"id": n, "regions": [{"phrase": text, "x": 1}]})},
    "RedCaps": images("images/pics/a{}.jpg")
    | {
        "annotations/pics_2020.json": {
            "info": {"year": 2020},
            "annotations": each(lambda n, text: {"image_id": f"a{n}", "caption": text, "raw_caption": text.title()}),
        }
    },
    "LLaVA, ShareGPT4V": {
        "images.zip": zipped(images("GCC_{}.jpg")),
        "chat.json": each(lambda n, text: {"id": f"GCC_{n}", "image": f"GCC_{n}.jpg", "conversations": turns(text)}),
    },
    "JourneyDB": {
        "imgs/001.tgz": tarred({"001/1.jpg": FOX}, "gz"),
        "imgs/002.tgz": tarred({"002/2.jpg": OWL}, "gz"),
        "train_anno.jsonl": lines('{{"img_path": "./00{n}/{n}.jpg", "prompt": "p", "Task2": {{"Caption": "{text}"}}}}'),
    },
    "DiffusionDB": {
        "part-000001.zip": zipped(
            images("{}.png") | {"part-000001.json": json.dumps({f"{n}.png": {"p": text, "se": 7} for n, text in BOTH})}
        )
    },
    "CUB-200 with Reed's captions": images("images/00{0}.Kind/Kind_{0}.jpg")
    | {f"text/00{n}.Kind/Kind_{n}.txt": text for n, text in BOTH}
    | {"classes.txt": lines("{n} 00{n}.Kind")},
    "Places365": {
        "data_256/a/abbey/1.jpg": FOX,
        "data_256/b/bakery/shop/1.jpg": OWL,
        "places365_train_standard.txt": "/a/abbey/1.jpg 0\n/b/bakery/shop/1.jpg 1\n",
        "categories_places365.txt": "/a/abbey 0\n/b/bakery/shop 1\n",
    },
    "ImageNet validation, from Kaggle": images("val/ILSVRC2012_val_{}.JPEG")
    | {
        "LOC_val_solution.csv": "ImageId,PredictionString\n"
        + lines("ILSVRC2012_val_{n},n0100000{n} 1 2 30 31 n0100000{n} 5 6 7 8 "),
        "LOC_synset_mapping.txt": lines("n0100000{n} {text}"),
    },
    "Tiny ImageNet validation": images("val/images/val_{}.JPEG")
    | {
        "val/val_annotations.txt": lines("val_{n}.JPEG\tn0100000{n}\t0\t32\t44\t62"),
        "words.txt": "n00001740\tentity\n" + lines("n0100000{n}\t{text}"),
    },
    "Oxford-IIIT Pet": images("images/Bengal_{}.jpg")
    | {"annotations/list.txt": "#Image CLASS-ID SPECIES BREED ID\n#ID: 1:37 Class ids\n" + lines("Bengal_{n} {n} 1 6")},
    "ControlNet's Fill50K": images("target/{}.png")
    | images("source/{}.png")
    | {"prompt.json": lines('{{"source": "source/{n}.png", "target": "target/{n}.png", "prompt": "{text}"}}')},
    "gallery-dl with `--write-metadata`": images("danbooru/{}.jpg")
    | {f"danbooru/{n}.jpg.json": {"category": "danbooru", "tag_string": text} for n, text in BOTH},
}
LABELLED = {
    "CUB-200 with Reed's captions": [(["a red fox"], "001.Kind"), (["an owl, awake"], "002.Kind")],
    "Places365": [([""], "/a/abbey"), ([""], "/b/bakery/shop")],
    "ImageNet validation, from Kaggle": [([text], text) for _, text in BOTH],
    "Tiny ImageNet validation": [([text], text) for _, text in BOTH],
    "Oxford-IIIT Pet": [([""], 1), ([""], 2)],
}


def test_each_command_has_its_imitation():
    assert list(COMMANDS) == list(IMITATIONS)


@pytest.mark.parametrize("name", IMITATIONS)
def test_the_command(cli, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    write(
        ".", {path: one if isinstance(one, str | bytes) else json.dumps(one) for path, one in IMITATIONS[name].items()}
    )
    result = cli(*shlex.split(COMMANDS[name])[1:])
    assert result.status == 0, result.err
    classes = dict(enumerate(json.loads(Path("out/manifest.json").read_text())["class_names"])) | {-1: None}
    samples = [sample for _, sample in sorted(stored("out").items())]
    assert [sample["raw"]["jpg"] for sample in samples] == [FOX, OWL]
    found = [(sample["captions"], classes.get(sample["label"], sample["label"])) for sample in samples]
    assert found == LABELLED.get(name, CAPTIONED)
    assert all(("conditioning" in sample) == ("--conditioning" in COMMANDS[name]) for sample in samples)
