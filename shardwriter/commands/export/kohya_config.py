"""The file for kohya's --dataset_config, and the folders that it lists.

kohya sets the buckets for a whole dataset, and the repeats and `is_reg` for a subset, which is a folder. So each
resolution is a dataset, and each number of repeats a subset of it.
"""

import json
import math
import os
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

CONDITIONING_FOLDER = "conditioning/"
_BUCKET_STEPS = (64, 32, 16, 8)

Sizes = Collection[tuple[int, int]]


class Subset(NamedTuple):
    resolution: int  # 0 in a dataset without resolutions
    is_regularisation: bool
    repeats: int
    folder: str

    @classmethod
    def of(cls, resolution: int, is_regularisation: bool, repeats: int, names_repeats: bool) -> "Subset":
        folder = f"{resolution}/" if resolution else ""
        if is_regularisation:
            folder += "reg/"
        if names_repeats:  # kohya reads them from the name. A word after them would caption the images that have none.
            folder += f"{repeats}_/"
        return cls(resolution, is_regularisation, repeats, folder)


class Config(NamedTuple):
    root: str
    sizes: Mapping[int, Sizes]  # the buckets at each resolution
    subsets: Iterable[Subset]
    wildcards: bool
    alpha_mask: bool

    def toml(self, controlnet: bool) -> str:
        sections = []
        for resolution, sizes in sorted(self.sizes.items()):
            subsets = sorted(subset for subset in self.subsets if subset.resolution == resolution)
            if controlnet:  # Its scripts know no regularisation images.
                subsets = [subset for subset in subsets if not subset.is_regularisation]
            if not subsets:
                continue
            settings = {"enable_bucket": True, **bucket_settings(sizes), "caption_extension": ".txt"}
            if self.wildcards:
                settings["enable_wildcard"] = True
            sections.append(_toml_section("datasets", settings))
            sections += [_toml_section("datasets.subsets", self._settings_of(one, controlnet)) for one in subsets]
        return "# For kohya's --dataset_config. If this folder moves, change the paths.\n" + "\n".join(sections)

    def _settings_of(self, subset: Subset, controlnet: bool) -> dict[str, Any]:
        settings: dict[str, Any] = {"image_dir": self._path(subset.folder), "num_repeats": subset.repeats}
        if subset.is_regularisation:
            settings["is_reg"] = True
        if controlnet:
            settings["conditioning_data_dir"] = self._path(CONDITIONING_FOLDER + subset.folder)
        elif self.alpha_mask:
            settings["alpha_mask"] = True
        return settings

    def _path(self, folder: str) -> str:
        return os.path.normpath(os.path.join(self.root, folder))


def bucket_settings(sizes: Sizes) -> dict[str, Any]:
    """The settings under which kohya leaves every image at its size, as the latents need. Empty if there are none."""
    divisor = math.gcd(*(side for size in sizes for side in size))  # It is 0 for images of any size.
    steps = [step for step in _BUCKET_STEPS if divisor and divisor % step == 0]
    if not steps:
        return {}
    step = max(steps)
    largest_area = max(width * height for width, height in sizes)
    side = step * math.ceil(math.sqrt(largest_area) / step)
    return {
        "resolution": side,
        "bucket_no_upscale": True,
        "bucket_reso_steps": step,
        "min_bucket_reso": step,
        "max_bucket_reso": side,
    }


def _toml_section(name: str, values: dict[str, Any]) -> str:
    """TOML writes whole numbers, booleans and strings as JSON does."""
    lines = [f"{key} = {json.dumps(value, ensure_ascii=False)}\n" for key, value in values.items()]
    return f"[[{name}]]\n" + "".join(lines)
