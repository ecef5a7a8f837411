"""Installs everything into .venv and runs a task. It needs nothing but Python.

python3 tools/run.py demo              build a few photos with CLIP and a VAE, then stream batches
python3 tools/run.py test [ARGS]       the checks of lint, then pytest; ARGS go to pytest
python3 tools/run.py lint              ruff, mypy, and import-linter for the layers
python3 tools/run.py benchmark [ARGS]  us and the peers on the same data; see --help
"""

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = Path(os.environ.get("SHARDWRITER_VENV", ROOT / ".venv"))


def run(program: str, *arguments: object, cwd: Path = ROOT) -> None:
    """Run one of the environment's programs, and stop if it fails."""
    if status := subprocess.run([VENV / "bin" / program, *map(str, arguments)], cwd=cwd).returncode:
        sys.exit(status)


def python(*arguments: object, cwd: Path = ROOT) -> None:
    run("python", *arguments, cwd=cwd)


def install(extra: str) -> None:
    """Install again only when pyproject.toml has changed, or the checkout has moved."""
    wanted = hashlib.sha256((ROOT / "pyproject.toml").read_bytes() + bytes(ROOT)).hexdigest()
    done = VENV / f"installed-{extra}"
    if done.exists() and done.read_text() == wanted:
        return
    if not (VENV / "bin" / "pip").exists():
        venv.create(VENV, with_pip=True, symlinks=True)
    print(f"Installing shardwriter[{extra}] into {VENV}. With torch, that takes a few minutes.", flush=True)
    python("-m", "pip", "install", "--quiet", "--editable", f".[{extra}]")
    done.write_text(wanted)


def lint() -> None:
    python("-m", "ruff", "check", ".")
    python("-m", "ruff", "format", "--check", ".")
    # mypy and import-linter do not follow setuptools' package-dir, so they get the folders as they are installed.
    with tempfile.TemporaryDirectory() as tree:
        shutil.copytree(ROOT / "shardwriter", Path(tree, "shardwriter"))
        for name in ("loaders", "encoders"):
            shutil.copytree(ROOT / name, Path(tree, "shardwriter", name))
        shutil.copy(ROOT / "pyproject.toml", tree)
        python("-m", "mypy", "--cache-dir", ROOT / ".mypy_cache", "shardwriter", cwd=Path(tree))
        run("lint-imports", "--no-cache", cwd=Path(tree))


def main() -> None:
    task, *arguments = sys.argv[1:] or [""]
    if task not in ("demo", "test", "lint", "benchmark"):
        sys.exit(__doc__)
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("shardwriter needs Python 3.11 or later")
    install("demo" if task == "demo" else "dev")
    if task == "demo":
        python(ROOT / "tools" / "demo.py")
    elif task == "benchmark":
        python(ROOT / "tools" / "benchmark", *arguments, cwd=Path.cwd())
    else:
        lint()
        if task == "test":
            python("-m", "pytest", *arguments)


if __name__ == "__main__":
    main()
