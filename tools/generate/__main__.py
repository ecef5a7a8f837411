"""Writes the files that are made from the declarations of the options and from docstrings.

python tools/generate            write them
python tools/generate --check    only say which are out of date
"""

import sys
from pathlib import Path

import signatures

ROOT = Path(__file__).resolve().parents[2]
GENERATED = {
    "shardwriter/api/build.py": signatures.build_module,
    "shardwriter/sources/opening.py": signatures.open_source_module,
}


def main() -> None:
    if sys.argv[1:] not in ([], ["--check"]):
        sys.exit(__doc__)
    for name, generate in GENERATED.items():
        path, text = ROOT / name, generate()
        if path.exists() and path.read_text("utf-8") == text:
            continue
        if "--check" in sys.argv:
            sys.exit(f"{name} is out of date: run `python tools/generate`")
        path.write_text(text, "utf-8")
        print(f"Wrote {name}")


if __name__ == "__main__":
    main()
