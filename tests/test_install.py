"""The built package, used from a folder that has a loaders/ and an encoders/ of its own."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from helpers import write

ROOT = Path(__file__).parent.parent
SCRIPT = """
import encoders, loaders, shardwriter, shardwriter.loaders, sys
from shardwriter.cli import main
assert (encoders.OWNER, loaders.OWNER) == ("theirs", "theirs")
assert main(["build", *sys.argv[1:]]) == main(["preview", "out", "out.html"]) == 0
assert sum(len(batch["latent"]) for batch in shardwriter.loaders.Loader("out", 4)) == 12
ours = [module for name, module in sys.modules.items() if name.startswith("shardwriter")]
print({module.__file__.split("/shardwriter/")[0] for module in ours})
"""


def test_the_main_job_from_an_installed_copy(tmp_path, photos, tiny_vae, tiny_clip):
    source = shutil.copytree(
        ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "build", "demo", "*.egg-info")
    )
    site = tmp_path / "site"
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", site, source], check=True
    )
    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {"shardwriter", "bin"}
    theirs = write(
        tmp_path / "training", {f"{name}/__init__.py": "OWNER = 'theirs'" for name in ("loaders", "encoders")}
    )
    command = [sys.executable, "-c", SCRIPT, photos, "out", "--size", "32", "--vae", tiny_vae, "--clip", tiny_clip]
    result = subprocess.run(
        command, cwd=theirs, env=os.environ | {"PYTHONPATH": str(site)}, capture_output=True, text=True
    )
    assert result.stdout.splitlines()[-1:] == [str({str(site)})], result.stderr
