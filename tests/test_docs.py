"""Runs the examples of each page in order, with tiny models in the place of the real ones."""

import re
import shlex
from dataclasses import fields
from pathlib import Path

import pytest
from helpers import build, jpeg, photo_folder, tarred, write

from shardwriter.options import BuildOptions, flag_of

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(sh|python)\n(.*?)^```", re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name)
def test_the_examples_run(cli, page, tmp_path, monkeypatch, tiny_vae, tiny_clip, request):
    monkeypatch.chdir(tmp_path)
    build(photo_folder("photos", 6), "other", size=32)
    photo_folder("more-photos", 2, start=50)
    write(".", {"captions.csv": "file_name,caption\n000.jpg,hello", "their-shards/0.tar": tarred({"a.jpg": jpeg(0)})})
    stand_ins = {"stabilityai/sd-vae-ft-mse": tiny_vae, "ViT-B-32:openai": tiny_clip}
    if any("s3://bucket" in code for _, code in BLOCK.findall(page.read_text())):
        stand_ins["s3://bucket"] = request.getfixturevalue("s3").url
    scope = {}
    for language, code in BLOCK.findall(page.read_text()):
        for real, tiny in stand_ins.items():
            code = code.replace(real, str(tiny))
        if language == "python":
            exec(code, scope)
        for line in code.splitlines() if language == "sh" else ():
            program, *arguments = shlex.split(line)
            result = cli(*arguments)
            assert (program, result.status) == ("shardwriter", 0), result.err


def test_links_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            assert not anchor or f"# {anchor.replace('-', ' ')}\n" in target.read_text().lower(), (page.name, anchor)


def test_help_lists_every_option(capsys):
    from shardwriter.cli import main

    with pytest.raises(SystemExit):
        main(["build", "--help"])
    shown = capsys.readouterr().out
    assert [option.name for option in fields(BuildOptions) if flag_of(option.name) not in shown] == ["encoders"]
