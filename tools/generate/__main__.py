"""Writes the files that are made from the declarations of the options and from docstrings.

Run `python tools/generate` after you change an option or a public docstring. tests/test_generated.py fails until then.
"""

import sys
from pathlib import Path

import signatures

ROOT = Path(__file__).resolve().parents[2]


def reference_page() -> str:
    import reference  # It imports the generated modules, which must be current by now.

    return reference.page()


GENERATED = {
    "shardwriter/api/build.py": signatures.build_module,
    "shardwriter/api/add.py": signatures.add_module,
    "shardwriter/sources/opening.py": signatures.open_source_module,
    "docs/reference.md": reference_page,
}


def outdated_files(write: bool) -> list[str]:
    outdated = []
    for name, generate in GENERATED.items():
        path, text = ROOT / name, generate()
        if not path.exists() or path.read_text("utf-8") != text:
            outdated.append(name)
            if write:
                path.write_text(text, "utf-8")
    return outdated


if __name__ == "__main__":
    if sys.argv[1:]:
        sys.exit(__doc__)
    for name in outdated_files(write=True):
        print(f"Wrote {name}")
