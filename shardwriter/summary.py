"""What a build prints when it ends, and `info` at any time after."""

import json
from collections.abc import Iterator, Mapping

from shardwriter.errors import NotFoundError
from shardwriter.format.manifest import Manifest
from shardwriter.format.names import REJECTS
from shardwriter.format.rejects import parse_rejects
from shardwriter.messages import counted, human_bytes, printable
from shardwriter.storage import Store

_SHOWN = ("preset", "precision", "shift", "scale")
_EXAMPLES_FROM_BYTES = 1 << 16


def summarise(store: Store, manifest: Manifest, indexes: Store | None = None) -> str:
    """`indexes` is where the manifest is, if that is not beside the shards."""
    return "\n".join(printable(line) for line in _lines(store, manifest, indexes or store))


def _lines(store: Store, manifest: Manifest, indexes: Store) -> Iterator[str]:
    samples, shards = counted(manifest.samples, "sample"), counted(manifest.shards, "shard")
    yield f"{store}: {samples} in {shards}, {human_bytes(manifest.bytes)}"
    if manifest.changes is not None:
        yield "Changes:  {:,} added, {:,} changed, {:,} removed".format(*manifest.changes)
    yield "Sources:  " + ", ".join(f"{name} ({kind})" for name, kind in manifest.sources.items())
    yield "Shards:   " + store.describe(manifest.pattern)
    yield "Fields:   " + ", ".join(manifest.fields)
    if manifest.class_names:
        yield f"Classes:  {len(manifest.class_names):,}"
    for name, identity in manifest.encoders.items():
        about = ", ".join(
            f"{key} {value}" for key, value in identity.items() if key in _SHOWN and not isinstance(value, list)
        )
        yield f"Encoder:  {name} from {identity.get('model', 'a custom encoder')}" + (f" ({about})" if about else "")

    yield f"Rejects:  {sum(manifest.rejects.values()):,}" + f", listed in {indexes.describe(REJECTS)}" * bool(
        manifest.rejects
    )
    examples = _examples(indexes) if manifest.rejects else {}
    yield from _counts({reason + examples.get(reason, ""): count for reason, count in manifest.rejects.items()})
    if manifest.notes:
        yield "Notes:"
        yield from _counts(manifest.notes)
    error = manifest.mean_aspect_error
    yield "Buckets:" + ("" if error is None else f"  mean aspect error {error:.4f}")
    yield from _counts({"any size" if name == "any" else name: count for name, count in manifest.buckets.items()})
    yield "Load it:"
    yield "  from shardwriter.loaders import Loader"
    yield f"  loader = {_loader_call(store, manifest, indexes)}"


def _counts(counts: Mapping[str, int]) -> Iterator[str]:
    return (f"{count:>9,}  {name}" for name, count in counts.items())


def _examples(store: Store) -> dict[str, str]:
    try:
        rejects = parse_rejects(store.read_range(REJECTS, 0, _EXAMPLES_FROM_BYTES))
    except (NotFoundError, ValueError):
        return {}
    return {reject.reason: f", such as {reject.path}: {reject.detail}" for reject in reversed(rejects)}


def _loader_call(store: Store, manifest: Manifest, indexes: Store) -> str:
    has = manifest.fields
    pixels = next((name for name in ("latent", "image", "clip_image") if name in has), has[0])
    fields = [pixels, *(name for name in ("clip_text", "caption", "label") if name in has)]
    more = ", size=256" if pixels == "image" and "any" in manifest.buckets else ""
    if not indexes.root.startswith(store.root):
        more += f", index={json.dumps(indexes.url, ensure_ascii=False)}"
    return f"Loader({json.dumps(store.url, ensure_ascii=False)}, batch_size=8, fields={json.dumps(fields)}{more})"
