"""Where a dataset's sources are, so that `build DATASET --update` needs no source.

For each path, pattern or URL that a source was given as, its record keeps the ways to it, as `ways.py` makes them.
The way to a URL is that URL, unless it has a password or a query: then there is none.

A way may lead to a stranger of the same name once the dataset has moved. So a source that is found in a new place
must still have the images that the dataset has from it.
"""

import math
import os
from collections.abc import Iterable, Sequence
from itertools import islice

import numpy as np

from shardwriter.building.settings import ways
from shardwriter.building.stored.destination import Destination
from shardwriter.building.stored.ledger import ROW
from shardwriter.building.stored.source_records import SourceRecord, place_of
from shardwriter.errors import OptionError, Rejected
from shardwriter.format.names import sample_key
from shardwriter.format.sample import string_code
from shardwriter.sources import Found, Record, Source
from shardwriter.storage import Store, redact

_COMPARED_IMAGES = 16


def ways_to(location: str, dataset: Store) -> list[str]:
    """Empty if the location must not be stored."""
    location = location.removeprefix("file://")
    if "://" in location:
        return [location] if redact(location) == location else []
    return ways.ways_to(location, dataset)


def locations_of(record: SourceRecord, dataset: Store) -> tuple[str, ...]:
    """The paths, patterns and URLs to give for this source now. It raises if one of them cannot be told."""
    if record.place == []:
        raise OptionError(
            f"the source {record.name} of {dataset} was an iterable or another Python object, which a dataset cannot "
            "remember: pass it to `build` again, or update each other source with --update --append --source-name NAME"
        )
    if not record.locations:
        raise refusal(record, dataset, "the dataset has no record of where it is")

    candidates = [_candidates(some, record, dataset) for some in record.locations]
    chosen = [_choose(paths, record, dataset) for paths in candidates]
    found = tuple(dict.fromkeys(filter(None, chosen)))
    folders = {os.path.dirname(path) for path in found}
    is_list_of_files = bool(found) and all(map(os.path.isfile, found))
    for paths, path in zip(candidates, chosen):
        if path is None:
            # A file that is gone from a folder that is there counts as removed.
            if not is_list_of_files or not any(os.path.isdir(os.path.dirname(one)) for one in paths):
                raise refusal(record, dataset, f"there is nothing at {' or '.join(paths)}")
        elif path != paths[0] and os.path.dirname(paths[0]) in folders:
            # A copy of the folder lacks this file, and must not be filled up from the original.
            raise refusal(record, dataset, _either([os.path.dirname(paths[0]), os.path.dirname(path)]))
    return found


def former_folder(record: SourceRecord, found: Found) -> str | None:
    """Where the dataset lay, as far as a source that has stayed in its place tells."""
    if not record.locations or not found.locations or record.place != place_of(found.store):
        return None
    return ways.former_folder(record.locations[0], found.locations[0])


def refuse_a_stranger(source: Source, record: SourceRecord, destination: Destination) -> None:
    """For a source that was found in a new place. At least half of the images that are compared must be stored."""
    own_rows = (ledger.rows[ledger.rows["source"] == string_code(record.name)] for ledger in destination.each_ledger())
    rows = np.concatenate([np.empty(0, ROW), *own_rows])
    digests = [_image_digest(one) for one in _some_inputs(source, record.name, rows["key"])]
    stored = np.isin(np.array(digests, rows["digest"].dtype), rows["digest"]).sum()
    if not stored or stored < len(digests) / 2:
        cause = f"it lay elsewhere before, and {source.root or source.name} has other images"
        raise refusal(record, destination.store, cause)


def refusal(record: SourceRecord, dataset: Store, cause: str) -> OptionError:
    return OptionError(
        f"cannot update {dataset} from its source {record.name}, since {cause}: "
        "give the sources, as in `shardwriter build SOURCE... DATASET --update`"
    )


def shown(locations: Sequence[str]) -> str:
    if len(locations) == 1:
        return locations[0]
    return f"{locations[0]} and {len(locations) - 1:,} more"


def _candidates(stored: Sequence[str], record: SourceRecord, dataset: Store) -> list[str]:
    """Where one of a source's locations may be now."""
    if not stored:
        raise refusal(record, dataset, "its location was not stored, as it may have held a secret or a home folder")
    if "://" in stored[0]:
        return [stored[0]]
    paths = ways.follow(stored, dataset)
    if not paths:
        raise refusal(record, dataset, "that lay beside the folder from which the dataset was copied")
    return paths


def _choose(candidates: Sequence[str], record: SourceRecord, dataset: Store) -> str | None:
    existing = ways.without_copies([one for one in candidates if "://" in one or ways.exists(one)])
    if len(existing) > 1:
        raise refusal(record, dataset, _either(existing))
    return existing[0] if existing else None


def _either(paths: Sequence[str]) -> str:
    return f"it may be either {' or '.join(paths)}"


def _some_inputs(source: Source, name: str, stored_keys: np.ndarray) -> Iterable[Record]:
    """The start of a stream, or a few from all over a listed source."""
    records = source.records()
    if not isinstance(records, Sequence):
        return islice(records, _COMPARED_IMAGES)
    # Inputs that are new, or that a filter left out, show nothing.
    keys = np.fromiter((sample_key(name, record.path) for record in records), stored_keys.dtype)
    positions = np.flatnonzero(np.isin(keys, stored_keys)).tolist() or range(len(records))
    step = max(1, math.ceil(len(positions) / _COMPARED_IMAGES))
    return [records[position] for position in positions[::step]]


def _image_digest(record: Record) -> bytes:
    try:
        return record.load().image_digest()
    except Rejected:
        return b""
