"""Which prefix and variants the captions of each source get, and which the new dataset then has.

A copy of one of our datasets keeps the edits that its captions have already. The flags can add to those.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from shardwriter.building.inputs.given_sources import GivenSource
from shardwriter.building.settings.request import Request
from shardwriter.errors import OptionError
from shardwriter.format.caption_edits import CaptionEdit, edits_in
from shardwriter.sources.kinds.own import OwnSource

Edits = Mapping[str, Sequence[CaptionEdit]]
"""By the name of each source whose captions change. Only a dataset that had several sources itself has several."""


def edits_to_apply(sources: Sequence[GivenSource]) -> Edits:
    edits = {given.name: _wanted(given) for given in sources}
    return {given.name: edits[given.name] for given in sources if edits[given.name] != _present(given)}


def edits_to_record(request: Request, sources: Sequence[GivenSource]) -> list[dict[str, Any]]:
    """For the manifest. It is empty if no caption is edited."""
    edits = [edit for given in sources if not given.is_regularisation for edit in _wanted(given)]
    if request.old and request.options.append:
        edits += edits_in(request.old)
    return [asdict(edit) for edit in dict.fromkeys(edits)] if any(edits) else []


def _present(given: GivenSource) -> list[CaptionEdit]:
    return edits_in(given.source.dataset.manifest) if isinstance(given.source, OwnSource) else [CaptionEdit()]


def _wanted(given: GivenSource) -> list[CaptionEdit]:
    options = given.options
    edits = []
    for edit in _present(given):
        if options.caption_prefix:
            if edit.prefix not in ("", options.caption_prefix):
                raise OptionError(
                    f"the captions of {given.name} have the prefix {edit.prefix!r} already: pass --caption-prefix none "
                    "to keep it, or first change it in that dataset with --update"
                )
            edit = replace(edit, prefix=options.caption_prefix)
        if options.caption_variants and options.caption_variants > edit.variants:
            edit = replace(edit, variants=options.caption_variants, keep_tags=options.keep_tags, seed=options.seed)
        edits.append(edit)
    return list(dict.fromkeys(edits))
