"""The files that `python tools/generate` writes: two signatures and docs/reference.md."""

import runpy
from dataclasses import dataclass
from pathlib import Path

import pytest

from shardwriter.cli import make_parser

ROOT = Path(__file__).parent.parent


@pytest.fixture(autouse=True)
def generator_on_the_path(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tools/generate")


def test_the_generated_files_are_current():
    generator = runpy.run_path(str(ROOT / "tools/generate/__main__.py"))
    assert generator["outdated_files"](write=False) == [], "run `python tools/generate`"


def test_the_reference_has_every_flag_that_the_help_shows():
    reference = (ROOT / "docs/reference.md").read_text()
    for name, command in make_parser().commands.items():
        flags = {word for word in command.format_help().split() if word.startswith("--") and word[-1].isalpha()}
        assert len(flags) > 2
        assert (name, [flag for flag in flags if f"`{flag}" not in reference]) == (name, [])


@dataclass
class Blur:
    """Blurs.

    Args:
        radius: How far,
            in pixels.
    """

    radius: int | None = 2


def lacks_one(radius: int, sigma: float) -> None:
    """Blurs.

    Args:
        radius: How far.
    """


def has_one_too_many() -> None:
    """Blurs.

    Args:
        radius: How far.
    """


def test_a_keyword_is_listed_with_its_type_default_and_meaning():
    import reference

    assert reference.keywords_of(Blur) == [("radius", "int | None", "`2`", "How far, in pixels.")]


@pytest.mark.parametrize(("function", "keyword"), [(lacks_one, "sigma"), (has_one_too_many, "radius")])
def test_a_docstring_that_differs_from_the_signature_stops_the_generator(function, keyword):
    import reference

    with pytest.raises(SystemExit, match=f"{keyword}.*run `python tools/generate`"):
        reference.keywords_of(function)
