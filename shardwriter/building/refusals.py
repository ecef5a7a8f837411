"""The ways in which a build declines to go on, each with its cause and its remedy."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from shardwriter.building.revision import PRESENT
from shardwriter.encoders import MODEL_OPTIONS, Encoder
from shardwriter.errors import BuildError
from shardwriter.format.manifest import Manifest
from shardwriter.format.names import REJECTS
from shardwriter.format.rejects import Reject
from shardwriter.options import BuildOptions, flag_of
from shardwriter.storage import Store

if TYPE_CHECKING:
    from shardwriter.building.comparison import Comparison
    from shardwriter.building.request import Request

_UPDATE = "pass --update to bring it in line, or build into a new folder"


def same_settings(store: Store, stored: Mapping[str, Any], wanted: Mapping[str, Any], appending: bool) -> None:
    differences = [
        f"{flag_of(name)} was {_show(stored[name])} and is now {_show(value)}"
        for name, value in wanted.items()
        if stored.get(name, value) != value
    ]
    if differences:
        remedy = "append first, and then change them with --update and every source" if appending else _UPDATE
        raise BuildError(f"{store} was built with other settings ({'; '.join(differences)}): {remedy}")


def same_encoders(
    store: Store, old: Manifest, encoders: Sequence[Encoder], settings: Mapping[str, Any], may_change: bool
) -> None:
    now = {encoder.name: encoder.identity for encoder in encoders}
    unset = any(old.settings.get(name) != settings[name] for name in (*MODEL_OPTIONS, "flip", "drop"))
    for name in old.encoders.keys() - now.keys():
        if not (may_change and unset):
            raise BuildError(
                f"{store} has {name} from an encoder that this build lacks: pass that encoder again, "
                f"or pass --update --drop {name}"
            )
    for name, identity in () if may_change else now.items():
        then = old.encoders.get(name, {})
        if differing := [key for key, value in json.loads(json.dumps(identity)).items() if then.get(key) != value]:
            raise BuildError(
                f"the model for {name} differs in {' and '.join(differing)} from the one that {store} "
                f"was built with: {_UPDATE}"
            )


def changed_source(request: "Request", comparison: "Comparison") -> BuildError:
    store = request.store
    if lost_shards := request.destination.lost_files():
        return BuildError(f"{store.describe(lost_shards[0])} is missing or cut short: pass --update to make it again")
    counts = {"new": comparison.new[False], "changed": comparison.changed, "removed": comparison.missing()}
    changes = ", ".join(f"{count:,} {kind}" for kind, count in counts.items() if count)
    cause = "has changed" if request.revision == PRESENT else "has changed, or is read in another way,"
    return BuildError(
        f"the source {cause} since {store} was built ({changes or 'its name, rejects or classes'}): {_UPDATE}"
    )


def append_only_adds(store: Store, comparison: "Comparison", options: BuildOptions) -> None:
    if options.append and not options.update and comparison.changed:
        raise BuildError(
            f"{store} already has {comparison.changed:,} other samples under the same source and file names: "
            "pass --source-name to add these beside them, or --update as well to replace them"
        )


def too_many_rejects(
    store: Store, rejects: Sequence[Reject], samples: int, options: BuildOptions, listed: bool
) -> BuildError:
    if not rejects:
        return BuildError("the source gave no samples")
    reasons = Counter(reject.reason for reject in rejects).most_common()
    example = min(reject for reject in rejects if reject.reason == reasons[0][0])
    counted = ", ".join(f"{count:,} {reason}" for reason, count in reasons)
    limit = f", more than --max-rejects {options.max_rejects:g} allows" if samples else ""
    where = f"; all are in {store.describe(REJECTS)}" if listed else ""
    return BuildError(
        f"{len(rejects):,} of {len(rejects) + samples:,} inputs were rejected{limit} ({counted}), "
        f"such as {example.path!r}: {example.detail}{where}"
    )


def _show(value: Any) -> str:
    if isinstance(value, list):
        return ("x" if len(value) == 2 and isinstance(value[0], int) else ",").join(map(str, value))
    return "not set" if value is None or value is False else "set" if value is True else str(value)
