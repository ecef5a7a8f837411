"""What --caption-prefix and --caption-variants do to a sample's captions, before those are stored and encoded.

    edit = CaptionEdit("ohwx", variants=2)
    edit.apply(["a fox, snow"], key)        ["ohwx, a fox, snow", "ohwx, snow, a fox"]

An edit only adds what is missing, so applying it twice changes nothing more. A manifest lists the edits of its sources,
so that captions which come later get them too. A sample's own edit is known by the prefix that its captions start with.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from shardwriter.format.dataset import StoredDataset
from shardwriter.format.manifest import Manifest
from shardwriter.format.sample import REGULARISATION, string_code

_SHUFFLES_PER_VARIANT = 20  # A shuffle may repeat an earlier one, and a few tags have only a few orders.

_Tags = tuple[str, ...]


def tags_of(caption: str) -> list[str]:
    return [tag.strip() for tag in caption.split(",") if tag.strip()]


def caption_of(tags: Sequence[str]) -> str:
    return ", ".join(tags)


@dataclass(frozen=True)
class CaptionEdit:
    """The names of the attributes are those in a manifest."""

    prefix: str = ""
    variants: int = 1  # how many orders of its tags a caption is stored in, counting its own
    keep_tags: int = 0  # how many tags after the prefix stay in their places
    seed: int = 0

    def __bool__(self) -> bool:
        return bool(self.prefix) or self.variants > 1

    def without_prefix(self) -> Self:
        return replace(self, prefix="")

    def apply(self, captions: Sequence[str], key: str) -> list[str]:
        if self.prefix:
            captions = [self._prefixed(caption) for caption in captions or [""]]
        edited = list(dict.fromkeys(captions))
        for orders in self._by_tags(edited):
            edited += self._more_orders(orders, key)
        return edited

    def undo(self, captions: Sequence[str]) -> list[str]:
        """The captions without their variants and their prefix. "ohwx woman" stays, since no edit wrote that."""
        firsts = [orders[0] for orders in self._by_tags(captions)] if self.variants > 1 else captions
        if not self.prefix:
            return [caption for caption in firsts if caption]
        return [caption.removeprefix(self._lead) for caption in firsts if caption != self._word]

    def starts(self, caption: str) -> bool:
        """Whether the caption has the prefix. "ohwx woman" has the prefix "ohwx", and "cattle" has not "cat"."""
        return bool(self.prefix and re.match(rf"{re.escape(self._word)}(?!(?<=\w)\w)", caption))

    @property
    def _word(self) -> str:
        return self.prefix.rstrip(", ")

    @property
    def _lead(self) -> str:
        """The prefix, with what parts it from a caption. One that ends in a space or a sign needs no comma."""
        if self.prefix.endswith(" "):
            return self.prefix
        return self.prefix + (" " if self.prefix.endswith((",", ".", ":", ";")) else ", ")

    def _prefixed(self, caption: str) -> str:
        if not caption:
            return self._word
        return caption if self.starts(caption) else self._lead + caption

    def _split(self, caption: str) -> tuple[_Tags, _Tags]:
        """The tags that stay in their places, and the others."""
        commas = self._lead.count(",") if self.prefix else 0
        kept = max(commas + self.keep_tags, len(tags_of(self.prefix)))
        tags = tuple(tags_of(caption))
        return tags[:kept], tags[kept:]

    def _by_tags(self, captions: Sequence[str]) -> list[list[str]]:
        """Groups the captions that are orders of the same tags."""
        groups: dict[tuple[_Tags, _Tags], list[str]] = {}
        for caption in captions:
            fixed, free = self._split(caption)
            groups.setdefault((fixed, tuple(sorted(free))), []).append(caption)
        return list(groups.values())

    def _more_orders(self, present: Sequence[str], key: str) -> list[str]:
        """Those that fill up one group. Sorting by checksums shuffles alike in every release, unlike a generator."""
        fixed, free = self._split(present[0])
        seen = {self._split(caption)[1] for caption in present}
        more = []
        for shuffle in range(_SHUFFLES_PER_VARIANT * self.variants):
            if len(seen) >= self.variants or len(free) < 2:
                break
            ranks = [string_code(f"{self.seed} {key} {shuffle} {at}") for at in range(len(free))]
            order = tuple(tag for _, tag in sorted(zip(ranks, free)))
            if order not in seen:
                seen.add(order)
                more.append(caption_of(fixed + order))
        return more


def edits_in(manifest: Manifest) -> list[CaptionEdit]:
    """At least one, which may do nothing."""
    return [CaptionEdit(**edit) for edit in manifest.caption_edits] or [CaptionEdit()]


def edit_for(edits: Sequence[CaptionEdit], captions: Sequence[str], is_regularisation: bool) -> CaptionEdit:
    """Which of several edits is that of a sample with these captions."""
    if is_regularisation:
        return edits[0].without_prefix()
    first = captions[0] if captions else ""
    fitting = [edit for edit in edits if not edit.prefix or edit.starts(first)]
    return max(fitting, key=lambda edit: len(edit.prefix), default=edits[0])


def edits_of_rows(dataset: StoredDataset, shard: int, own: Sequence[Sequence[str]]) -> list[CaptionEdit]:
    """The edit of each of a shard's samples. `own` are the captions that the shard itself holds."""
    edits = edits_in(dataset.manifest)
    flags = [False] * len(own)
    if dataset.manifest.has_regularisation:
        flags = dataset.values(shard, [REGULARISATION])[REGULARISATION]
    return [edit_for(edits, captions, flag is True) for captions, flag in zip(own, flags)]
