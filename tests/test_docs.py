"""Runs the examples of each page in order, with tiny models in the place of the real ones.

What happens to a fenced block depends on the words after its backticks:

    sh              each line must succeed; it is `shardwriter ...`, `python SCRIPT ...` or `echo TEXT > FILE`
    python          runs in one namespace for the whole page
    output          must be what the block before it printed, apart from what depends on the real models
    LANGUAGE NAME   is written to the file NAME, for the examples that follow
    anything else   is only shown; `py` is for Python that would change the whole process
"""

import re
import runpy
import shlex
import sys
from dataclasses import fields
from pathlib import Path

import pytest
from helpers import build, jpeg, photo_folder, tarred, write, zipped
from PIL import Image

from shardwriter.options import BuildOptions, flag_of

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES_WITH_EXAMPLES = [page for page in PAGES if re.search(r"^```(sh|python)$", page.read_text(), re.MULTILINE)]
BLOCK = re.compile(r"^```(\w+) ?(\S*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
DEPENDS_ON_THE_MODELS = re.compile(r"[\d.]+ [kM]B|\S+ \(precision .*\)|loss [\d.]+")


def make_the_inputs():
    """The folders and files that the examples take for granted."""
    photos = photo_folder("photos", 6)
    build(photos, "other", size=32)
    photo_folder("more-photos", 2, start=50)
    write("masks", {f"{photo.stem}.png": Image.open(photo).convert("L") for photo in photos.glob("*.jpg")})
    write("references", {f"{photo.stem}_0.png": Image.open(photo) for photo in photos.glob("*.jpg")})
    write("references", {f"{photo.stem}_1.png": Image.new("RGB", (40, 88)) for photo in photos.glob("*.jpg")})
    write("with-a-broken-file", {"a.jpg": jpeg(0), "b.jpg": jpeg(1), "broken.jpg": "not a JPEG"})
    photo_folder("after", 2, start=60)
    write("before", {"060.jpg": jpeg(0), "061.jpg": jpeg(1)})
    write("splits", {"train/a.jpg": jpeg(0), "val/b.jpg": jpeg(1)})
    write("animals", {"fox/a.jpg": jpeg(0), "owl/b.jpg": jpeg(1)})
    write(".", {"photos.zip": zipped({"a.jpg": jpeg(0)}), "their-shards/0.tar": tarred({"a.jpg": jpeg(0)})})
    for number, name in enumerate(("cats", "dogs")):
        write(name, {"000.jpg": jpeg(2 * number), "001.jpg": jpeg(2 * number + 1)})
        write(".", {f"{name}.csv": f"file_name,caption\n000.jpg,two {name}"})


@pytest.fixture
def tiny_dino(tmp_path_factory):
    """It has the patches and the width of dinov2-small."""
    from transformers import Dinov2Config, Dinov2Model

    folder = tmp_path_factory.mktemp("dino")
    Dinov2Model(Dinov2Config(hidden_size=384, num_hidden_layers=1, num_attention_heads=6)).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("page", PAGES_WITH_EXAMPLES, ids=lambda page: page.name)
def test_the_examples_run_and_print_what_is_shown(cli, page, tmp_path, monkeypatch, capsys, request):
    monkeypatch.chdir(tmp_path)
    make_the_inputs()
    blocks = BLOCK.findall(page.read_text())
    stand_ins = stand_ins_for("".join(text for language, _, text in blocks if language in ("sh", "python")), request)

    namespace, printed = {"__name__": "example"}, ""
    for language, file_name, text in blocks:
        code = text
        for real, stand_in in stand_ins.items():
            code = code.replace(real, stand_in)
        if file_name:
            write(".", {file_name: text})
        elif language == "sh":
            printed = "".join(run_command(line, cli, capsys) for line in code.splitlines())
        elif language == "python":
            capsys.readouterr()
            exec(code, namespace)
            printed = capsys.readouterr().out
        elif language == "output":
            assert DEPENDS_ON_THE_MODELS.sub("...", printed) == DEPENDS_ON_THE_MODELS.sub("...", text)


def stand_ins_for(code, request):
    """Only those that the code needs, since each takes time to make."""
    makers = {
        "stabilityai/sd-vae-ft-mse": lambda: request.getfixturevalue("tiny_vae"),
        "ViT-B-32:openai": lambda: request.getfixturevalue("tiny_clip"),
        "black-forest-labs/FLUX.2-klein-base-4B": lambda: request.getfixturevalue("saved_pipeline")(
            "Flux2KleinPipeline"
        ),
        "facebook/dinov2-small": lambda: request.getfixturevalue("tiny_dino"),
        "s3://bucket": lambda: request.getfixturevalue("s3").url,
    }
    if "tools/train_lora.py" in code:  # A tiny model is slow too, at the real sizes.
        makers |= {
            "tools/train_lora.py": lambda: ROOT / "tools/train_lora.py",
            "--text-encoder": lambda: "--text-length 32 --text-encoder",
            "512,768,1024": lambda: "64,128,192",
            "512=4,768=2,1024=1": lambda: "64=4,128=2,192=1",
            "512: 4, 768: 2, 1024: 1": lambda: "64: 4, 128: 2, 192: 1",
        }
    return {real: str(make()) for real, make in makers.items() if real in code}


def run_command(line, cli, capsys):
    """Gives what it printed. It runs in this process, since a new one would have to import torch again."""
    program, *arguments = shlex.split(line, comments=True)
    if program == "echo":
        text, redirection, file_name = arguments
        assert redirection == ">"
        write(".", {file_name: text + "\n"})
        return ""
    if program == "python":
        capsys.readouterr()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys, "argv", arguments)
            runpy.run_path(arguments[0], run_name="__main__")
        return capsys.readouterr().out
    result = cli(*arguments)
    assert (program, result.status) == ("shardwriter", 0), f"{line}\n{result.err}"
    return result.out


def anchors_of(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.+)$", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


def test_the_pages_that_the_code_names_exist():
    code = "".join(
        file.read_text() for name in ("shardwriter", "loaders", "encoders") for file in (ROOT / name).rglob("*.py")
    )
    named = set(re.findall(r"docs/\w+\.md", code))
    assert named
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"](docs/{page.name})" not in readme] == []


def test_help_lists_every_option(capsys):
    from shardwriter.cli import main

    with pytest.raises(SystemExit):
        main(["build", "--help"])
    shown = capsys.readouterr().out
    assert [option.name for option in fields(BuildOptions) if flag_of(option.name) not in shown] == ["encoders"]
