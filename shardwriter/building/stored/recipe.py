"""A recipe says how samples are made: it holds a fingerprint of the settings behind each step.

The steps are the index's columns, the set of members, the stored image, the order, and one for each encoder. Every
ledger stores the recipe of its shard. A sample stays as it is only if the whole recipe is the same, and where it is
not, the result of each step whose fingerprint is the same still serves again.

With resolutions, the steps that see pictures stand once more for each, as in "512.image". They have the
fingerprints that `--buckets 512` gives, so what one of the two made serves the other.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from shardwriter.building.stored.revision import FIRST
from shardwriter.encoders import Encoder
from shardwriter.encoders.spatial import spatial_encoders
from shardwriter.format.checksum import fingerprint
from shardwriter.format.manifest import meaning_of
from shardwriter.format.references import reads_references
from shardwriter.format.resolutions import prefix_of, without_prefix
from shardwriter.options import GEOMETRY, SHARDS, BuildOptions, settings_to_store

Recipe = Mapping[str, str]

_REVISION = "revision of the readers"
REFERENCES_STEP = "fitting of the references"  # A user's encoder, which is a step too, may be called "references".


def recipe_of(
    options: BuildOptions,
    encoders: Sequence[Encoder],
    metadata_types: Mapping[str, str],
    revision: int,
    resolutions: Sequence[int],
    has_references: bool,
) -> Recipe:
    """`resolutions` are those of the options, or else those that a copy takes over from its source."""
    geometry = settings_to_store(options.settings(GEOMETRY))
    steps: dict[str, Any] = {
        "columns": dict(metadata_types),
        "members": [bool(options.conditioning), options.mask == "alpha", bool(options.mask), options.drop],
        "image": [geometry, options.image_format, options.quality],
        "order": options.settings(SHARDS),
    }
    if has_references:
        steps[REFERENCES_STEP] = [geometry, options.reference_size]
    for encoder in encoders:
        identity = [meaning_of(encoder.identity), encoder.identity.get("precision")]
        steps[encoder.name] = [identity, list(encoder.fields), geometry if encoder.reads == "pixels" else None]
        if reads_references(encoder.reads, encoder.identity):
            steps[encoder.name].append(steps.get(REFERENCES_STEP))
    if resolutions:
        steps["repeated encoders"] = [encoder.name for encoder in spatial_encoders(encoders)]
    recipe = {step: fingerprint(settings) for step, settings in steps.items()}
    for resolution in resolutions:
        alone = replace(options, resolutions=None, buckets=(resolution, resolution)) if options.resolutions else options
        its_recipe = recipe_of(alone, encoders, metadata_types, FIRST, (), has_references)
        for step in ("image", *(encoder.name for encoder in encoders if encoder.reads != "captions")):
            of_a_copy = fingerprint([its_recipe[step], resolution])  # Its options do not tell the resolutions apart.
            recipe[prefix_of(resolution) + step] = its_recipe[step] if options.resolutions else of_a_copy
    if revision != FIRST:  # The first release knew of no revisions, and its recipes must still match.
        recipe[_REVISION] = str(revision)
    return recipe


def recipe_at(recipe: Recipe, resolution: int) -> Recipe:
    """The recipe of one resolution alone."""
    prefix = prefix_of(resolution)
    return {**recipe, **{without_prefix(step): value for step, value in recipe.items() if step.startswith(prefix)}}


def revision_of(recipe: Recipe) -> int:
    return int(recipe.get(_REVISION, FIRST))
