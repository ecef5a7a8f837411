"""Finds the models of a dataset's encoders again, for the samples that are new or have changed.

A manifest has only the public name of a model. For a local one, ledger/ keeps the ways to it, as a build does. That
file belongs to no version, and knows a model by the hash of its weights. Whatever is found is checked against the
stored identity once it is loaded.
"""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from shardwriter.building.adding.encoders import AddedEncoder, added_encoders, is_the_same_model, option_of
from shardwriter.building.inputs.inherited_fields import sizes_for
from shardwriter.building.settings import local_paths
from shardwriter.encoders import ENCODERS_OF, Encoder, Models
from shardwriter.encoders.locate import split_architecture
from shardwriter.encoders.protocol import with_spatial_fields
from shardwriter.errors import BuildError, NotFoundError, OptionError
from shardwriter.format import names
from shardwriter.format.checksum import sealed, unsealed
from shardwriter.format.dataset import StoredDataset
from shardwriter.options import EncoderOptions, RefreshOptions, flag_of
from shardwriter.storage import Store

_WAYS = names.LEDGER_FOLDER + "models.ledger"
_NAMING_FILES = {"vae": ("vae", "vae_family"), "text_encoder": ("text_encoder",), "clip": ("clip",)}

Found = Mapping[str, Mapping[str, str]]
"""By the hash of a model's weights, the values of the options that name its files."""


def files_named_by(options: EncoderOptions, encoders: Iterable[Encoder]) -> Found:
    """Those of the encoders that these options have loaded."""
    found = {}
    for encoder in encoders:
        option = option_of(encoder.name)
        if option and getattr(options, option) and "weights" in encoder.identity:
            found[encoder.identity["weights"]] = _files_in(options, option)
    return found


def _files_in(options: EncoderOptions, option: str) -> dict[str, str]:
    return {name: getattr(options, name) for name in _NAMING_FILES[option] if getattr(options, name)}


def remember_models(store: Store, options: EncoderOptions, encoders: Iterable[AddedEncoder]) -> None:
    """Notes where the local models among these lie. `options` loaded them."""
    known = _read_sealed(store, _WAYS)
    ways = dict(known)
    for encoder in encoders:
        if option := encoder.model_option:
            ways[encoder.identity["weights"]] = {
                name: {"name": local_paths.shown(name, value), "ways": local_paths.ways_to(name, value, store)}
                for name, value in _files_in(options, option).items()
            }
    if ways != known:
        store.write(_WAYS, sealed(json.dumps(ways, sort_keys=True).encode()))


def models_for(
    dataset: StoredDataset, encoders: Sequence[AddedEncoder], options: RefreshOptions, at_hand: Found
) -> list[Models]:
    """What loads these encoders. Those that share a model load it once."""
    own = [own_encoder(dataset, encoder, options) for encoder in encoders if not encoder.options]
    models = [Models(EncoderOptions(encoders=own), None)] if own else []

    sharing: dict[str, list[AddedEncoder]] = {}
    for encoder in encoders:
        if encoder.options:
            sharing.setdefault(json.dumps([encoder.options, encoder.geometry], sort_keys=True), []).append(encoder)
    for group in sharing.values():
        first, wanted = group[0], {encoder.name for encoder in group}
        assert first.options and first.model_option
        files = at_hand.get(first.identity["weights"]) or _files_of(dataset, first)
        loading = {**first.options, **files, "flip": any(name.endswith("_flip") for name in wanted)}
        running: dict[str, Any] = {"device": options.device, "batch_size": options.batch_size}
        left_out = set(ENCODERS_OF[first.model_option]) - wanted
        geometry = sizes_for(dataset, first.geometry)
        models.append(Models(EncoderOptions(**loading, **running), geometry, left_out, for_references=True))
    return models


def own_encoder(dataset: StoredDataset, added: AddedEncoder, options: RefreshOptions) -> Encoder:
    """The user's encoder that made these fields. Raises BuildError unless it is at hand."""
    given: Sequence[Encoder] = options.encoders
    for encoder in given:
        if encoder.name == added.name and is_the_same_model(added, with_spatial_fields(encoder)):
            return encoder
    inputs = "images" if added.reads == "pixels" else "captions"
    other = " with the identity that it had" if any(one.name == added.name for one in options.encoders) else ""
    raise BuildError(
        f"{dataset.shards} has {', '.join(added.types)} from your own encoder {added.name}, which new or changed "
        f"{inputs} need: pass it in encoders=[...]{other}, or first {_how_to_drop(dataset, added)}"
    )


def check_loaded(dataset: StoredDataset, added: AddedEncoder, loaded: Encoder) -> None:
    """A column never mixes the outputs of two models."""
    if is_the_same_model(added, loaded):
        return
    assert added.model_option
    raise BuildError(
        f"the model {added.identity['model']} is no longer the one that made the {added.name} of {dataset.shards}: "
        f"name that one, or another to encode every sample with, in `{_add_command(dataset)} "
        f"{flag_of(added.model_option)} MODEL`"
    )


def _add_command(dataset: StoredDataset) -> str:
    is_apart = not f"{dataset.indexes.root}/".startswith(f"{dataset.shards.root.rstrip('/')}/")
    return f"shardwriter add {dataset.shards}" + (f" --index {dataset.indexes}" if is_apart else "")


def _how_to_drop(dataset: StoredDataset, added: AddedEncoder) -> str:
    if added.in_shards:
        return f"copy the dataset without it: `shardwriter build {dataset.shards} OUT --drop {added.name}`"
    return f"take it away with `{_add_command(dataset)} --drop {added.name}`"


def _files_of(dataset: StoredDataset, added: AddedEncoder) -> dict[str, str]:
    """The values of the options that name the files of one of our models."""
    option, store = added.model_option, dataset.indexes
    assert option and added.options
    ways = _read_sealed(store, _WAYS).get(added.identity["weights"]) or _ways_of_build(dataset, added)
    files: dict[str, str] = {}
    for name, stored in ways.items():
        value = stored["name"]
        # A model that has moved is still found from the folder that holds it.
        at_hand = [value] if os.path.exists(split_architecture(value)[1]) else []
        try:
            files |= local_paths.found_again({name: value}, {name: [stored["ways"]]}, store, at_hand)
        except OptionError:
            raise BuildError(
                f"the {added.name} of {dataset.shards} came from {flag_of(name)} {value}, a local path that cannot be "
                "found from here: run this command in the folder that holds it, or first show where it is with "
                f"`{_add_command(dataset)} {flag_of(option)} PATH`"
            ) from None
    return files


def vae_family_of(dataset: StoredDataset) -> str | None:
    """The --vae-family of its latents. A local one comes with its path, or else is looked for in the working folder."""
    store, ledger = dataset.indexes, dataset.manifest.inputs_ledger
    added = added_encoders(dataset).get("latent")
    if added and added.options:
        family = added.options["vae_family"]
        ways = _read_sealed(store, _WAYS).get(added.identity["weights"], {}).get("vae_family", {}).get("ways")
    else:
        family = dataset.manifest.settings.get("vae_family")
        ways = _read_sealed(store, ledger).get("paths", {}).get("vae_family", [None])[0] if ledger else None
    if not family:
        return None
    at_hand = [family] if os.path.exists(family) else []
    try:
        return str(
            local_paths.found_again({"vae_family": family}, {"vae_family": [ways]}, store, at_hand)["vae_family"]
        )
    except OptionError:
        raise OptionError(
            f"the latents of {dataset.shards} came from --vae-family {family}, a local path that cannot be found from "
            "here: run this command in the folder that holds it"
        ) from None


def _ways_of_build(dataset: StoredDataset, added: AddedEncoder) -> dict[str, dict[str, Any]]:
    """For a model that the shards were built with."""
    option, ledger = added.model_option, dataset.manifest.inputs_ledger
    assert option and added.options
    paths = _read_sealed(dataset.indexes, ledger).get("paths", {}) if ledger and added.is_in_shards else {}
    return {option: {"name": added.options[option], "ways": paths.get(option, [None])[0]}}


def _read_sealed(store: Store, name: str) -> dict[str, Any]:
    """Empty if the file is lost or damaged, and a model is then looked for by its name."""
    with suppress(NotFoundError):
        return dict(json.loads(unsealed(store.read(name)) or b"{}"))
    return {}
