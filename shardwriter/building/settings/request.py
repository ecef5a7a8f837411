"""The first step of a build: its options, checked and set against what the destination already is.

For an update or an append, the flags lie on top of the dataset's stored settings.
No source is opened here, and nothing is written except what a killed writer left undone after its commit.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from shardwriter.building.settings import carry_over, local_paths
from shardwriter.building.stored import revision
from shardwriter.building.stored.destination import Destination, repaired
from shardwriter.building.stored.revision import DEFAULT_SETTINGS
from shardwriter.building.stored.source_records import PER_SOURCE, InputsLedger, Ways
from shardwriter.errors import DamagedError, DatasetError, OptionError
from shardwriter.format.manifest import Manifest
from shardwriter.imaging import formats
from shardwriter.imaging.buckets import Buckets
from shardwriter.imaging.geometry import Geometry
from shardwriter.options import BuildOptions, GeometryOptions
from shardwriter.storage import Location, OptionsFor, Store, open_store


@dataclass(frozen=True)
class Request:
    options: BuildOptions  # Each source has its own values for those of PER_SOURCE, in its `GivenSource`.
    flags: frozenset[str]  # the options that the command or its config file gave
    inherited: frozenset[str]  # the options of the whole dataset that are set only because they were stored
    forgets_lists: bool  # whether the stored values of --exclude are dropped
    geometry: Geometry
    settings: Mapping[str, Any]  # the options as a manifest shows them
    paths: Ways  # to the local files that the options of the whole dataset name

    destination: Destination  # as it was when the command began
    old_settings: Mapping[str, Any]
    old_inputs: InputsLedger
    old_revision: int

    column_encoders: tuple[Any, ...] = ()  # the user's encoders whose fields are columns, and so not in `options`
    changes_columns: bool = False  # whether it names another model or encoder for a field that is a column

    @property
    def store(self) -> Store:
        return self.destination.store

    @property
    def old(self) -> Manifest | None:
        """The manifest of the published dataset, if there is one."""
        return self.destination.manifest

    @property
    def only_checks(self) -> bool:
        """Without --update or --append, a command may only confirm that a finished dataset matches its sources."""
        return self.old is not None and not self.options.update and not self.options.append

    @property
    def may_change_settings(self) -> bool:
        return self.old is None or (self.options.update and not self.options.append)

    @property
    def rereads(self) -> bool:
        """Whether every given input is read again, changed or not, because an earlier release read it."""
        return self.options.update and self.old_revision != revision.PRESENT

    @property
    def revision(self) -> int:
        """That of the samples which this command makes."""
        return revision.PRESENT if self.rereads and self.may_change_settings else self.old_revision


def read_request(dest: Location, given: Mapping[str, Any], without_source: bool = False) -> Request:
    """`given` includes the options of a config file. `without_source` says that the dataset must know its sources."""
    forgets_lists = carry_over.forgets_lists(given)
    flags = carry_over.without_none(given)
    inherits = flags.get("update") or flags.get("append")

    # As far as they can be, the options are checked before a slow store is asked anything.
    early = BuildOptions.parse({"storage_options": flags.get("storage_options")} if inherits else flags)
    store = open_store(dest, early.storage_options)
    if without_source:
        _require_a_dataset_to_update(store, flags)
    destination = Destination(store, lists_later=True)
    if not flags.get("dry_run") and destination.needs_repair():
        destination = repaired(store)
    old = destination.manifest
    old_settings = revision.stored_settings(old, flags) if old else {}
    old_inputs = destination.inputs_ledger(old_settings)

    stored: dict[str, Any] = {}
    if old and inherits:
        ways = {name: some for name, some in old_inputs.paths.items() if name not in flags}
        stored = carry_over.carried_over(local_paths.found_again(old_settings, ways, store), flags)
    options = BuildOptions.parse(flags, stored)
    if store.remote and options.storage_options and options.source_storage_options is None:
        options = replace(options, source_storage_options=OptionsFor(store.url, options.storage_options))
    settings = local_paths.public_settings(options)
    unflagged = stored.keys() - {*flags, *PER_SOURCE}

    request = Request(
        options=options,
        flags=frozenset(flags),
        inherited=frozenset(name for name in unflagged if stored[name] != DEFAULT_SETTINGS.get(name)),
        forgets_lists=forgets_lists,
        geometry=geometry_of(options),
        settings=settings,
        paths=local_paths.ways_back(options, store, settings.keys() - PER_SOURCE),
        destination=destination,
        old_settings=old_settings,
        old_inputs=old_inputs,
        old_revision=destination.revision(),
    )
    if not request.may_change_settings:
        family = old_settings["vae_family"]  # An earlier release stored its whole path.
        shown = {**old_settings, "vae_family": family and local_paths.shown("vae_family", family)}
        carry_over.refuse_other_settings(store, shown, settings, flags, options.append)
    return request


def geometry_of(options: GeometryOptions, asked_by: str = "--buckets") -> Geometry:
    if options.resolutions:
        each = {at: replace(options, resolutions=None, buckets=(at, at)) for at in options.resolutions}
        return Geometry.of_resolutions({at: geometry_of(one, "--resolutions") for at, one in each.items()})
    upscale = not options.no_upscale
    buckets = None
    if options.buckets:
        buckets = Buckets.around(
            options.buckets, options.bucket_step, options.bucket_min, options.bucket_max, upscale, asked_by
        )
    for side in options.size or options.buckets or ():
        if side**2 > formats.MAX_PIXELS:
            raise OptionError(f"a side of {side} pixels is more than an image may have")
    return Geometry(options.size, options.fit, buckets, upscale, options.filter, options.background)


def _require_a_dataset_to_update(store: Store, flags: Mapping[str, Any]) -> None:
    """A lone path may as well be a source whose destination was forgotten, so the errors say how to give both."""
    if not flags.get("update"):
        raise OptionError("build needs a source and a destination; only --update takes a dataset alone")
    try:
        Manifest.read(store)
    except DamagedError:
        raise
    except DatasetError as error:
        raise OptionError(f"{error}. Only a finished dataset knows its sources: give SOURCE and DEST") from None
