"""What the package imports: exactly the libraries that pyproject.toml declares, and its own modules without a cycle."""

import ast
import graphlib
import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

ROOT = Path(__file__).parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS_OF_THE_TOOLS = ("dev", "demo", "fuzz")
IMPORTED_FOR_US = {
    "accelerate": "by diffusers",
    "beautifulsoup4": "by diffusers",
    "ftfy": "by diffusers",
    "protobuf": "by transformers",
    "sentencepiece": "by transformers",
    "s3fs": "by fsspec",
    "gcsfs": "by fsspec",
}
NEWER_STANDARD_MODULES = {"compression"}
PARTS_OF_TORCH = {"triton"}  # Its builds for CUDA install the release that they need, and the others need none.


def normalised(requirement):
    return re.sub(r"[-_.]+", "-", re.match(r"[\w.-]+", requirement)[0]).lower()


def module_name(path):
    """As it is installed: loaders/io/__init__.py is shardwriter.loaders.io."""
    parts = path.relative_to(ROOT).with_suffix("").parts
    return ".".join(["shardwriter", *(part for part in parts if part not in ("shardwriter", "__init__"))])


FILES = {
    module_name(path): path for top in ("shardwriter", "loaders", "encoders") for path in (ROOT / top).rglob("*.py")
}


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_text())):
        match node:
            case ast.Import(aliases):
                yield from (alias.name for alias in aliases)
            case ast.ImportFrom(module, aliases):
                for alias in aliases:
                    yield f"{module}.{alias.name}" if f"{module}.{alias.name}" in FILES else module
            case ast.Call(ast.Name("import_extra"), [ast.Constant(module), *_]):
                yield module


def imported_libraries():
    modules = {module.partition(".")[0] for path in FILES.values() for module in imported_by(path)}
    modules -= {"shardwriter", *sys.stdlib_module_names, *NEWER_STANDARD_MODULES, *PARTS_OF_TORCH}
    distributions = packages_distributions()
    return {normalised(distributions[module][0]) for module in modules}


def test_no_module_imports_itself_by_way_of_others():
    """import-linter compares siblings, so it misses a cycle through a package's own __init__.py."""
    graph = {name: set(imported_by(path)) & FILES.keys() for name, path in FILES.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(FILES)


def test_what_is_declared_is_what_is_used():
    requirements = list(PROJECT["dependencies"])
    for extra, more in PROJECT["optional-dependencies"].items():
        if extra not in EXTRAS_OF_THE_TOOLS:
            requirements += more
    assert set(map(normalised, requirements)) == imported_libraries() | IMPORTED_FOR_US.keys()
