"""Runs us and the peers in turn on the same data. Only ratios within one run mean anything."""

import argparse
import compileall
import os
from importlib.resources import files
from pathlib import Path

from harness import Bench
from races import cloud, core, fine_tuning, gpu, growth, sources, training, wide

RACES = {
    race.__name__.replace("_", "-"): race
    for race in (
        *(core.build, core.images, core.latents, core.vae, core.clip, core.text, core.scaling),
        *(training.accuracy, fine_tuning.fine_tuning),
        *(sources.sources, sources.small, sources.growth, cloud.s3, cloud.s3_commands, cloud.billion, cloud.shuffle),
        *(growth.growth_table, training.recipes, training.transforms, training.trainer),
        *(wide.wide_builds, wide.wide_models, wide.wide_loads, wide.commands),
        *(gpu.gpu_vae, gpu.gpu_clip, gpu.gpu_text, gpu.gpu_loads),
    )
}

parser = argparse.ArgumentParser(prog="python3 tools/run.py benchmark", description=__doc__)
parser.add_argument("races", nargs="*", metavar="RACE", help=f"{', '.join(RACES)} (default: all)")
parser.add_argument("--photos", type=Path, help="a folder of JPEGs (default: $SHARDWRITER_CORPUS/imagenet if set)")
parser.add_argument("--work", type=Path, default=Path(".benchmark"), help="for the data and the peers' environments")
parser.add_argument("--repeats", type=int, default=3)
parser.add_argument("--quick", action="store_true", help="a tenth of the data, to see that it all runs")
parser.add_argument("--samples", type=int, nargs="+", default=[1_000_000], help="the sizes of growth-table")
arguments = parser.parse_args()
if unknown := set(arguments.races) - RACES.keys():
    parser.error(f"there is no race {min(unknown)}")

corpus = os.environ.get("SHARDWRITER_CORPUS")
folder = arguments.photos or (Path(corpus, "imagenet") if corpus else Path(str(files("skimage") / "data")))
photos = sorted(path for path in folder.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
if not photos:
    parser.error(f"{folder} has no JPEGs")
print(f"{len(photos)} photos from {folder.name}, {os.cpu_count()} cores, medians of {arguments.repeats} runs")
for source in ("shardwriter", "loaders", "encoders", "tools/benchmark"):  # as pip has done for the peers
    compileall.compile_dir(Path(__file__).parents[2] / source, quiet=1)
bench = Bench(arguments.work.resolve(), photos, arguments.repeats, arguments.quick, arguments.samples)
for name in arguments.races or RACES:
    RACES[name](bench)
