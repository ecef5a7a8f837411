"""Which classes a build takes, and which number and name each gets."""

import re
from collections.abc import Mapping, Sequence

from shardwriter.errors import OptionError, Rejected, did_you_mean
from shardwriter.format.captions import lines_of
from shardwriter.format.manifest import find_manifest
from shardwriter.format.names import MANIFEST
from shardwriter.format.sample import NO_LABEL
from shardwriter.options import BuildOptions
from shardwriter.sources import Source
from shardwriter.sources.source import classes_named, in_order
from shardwriter.sources.tables.read import text_of
from shardwriter.storage import open_store, read_location

_ID_AND_NAME = re.compile(r"(n\d{8}|\d+(?=\s*[:,;\t ]\s*\D)|[^\t]+(?=\t))\s*[:,;\t ]?\s*(.*)")


class Classes:
    def __init__(self, sources: Sequence[Source], options: BuildOptions, stored: Mapping[str, str]) -> None:
        """`stored` are the classes of the dataset that is being updated, which keep their numbers."""
        present = {class_id: name for source in sources for class_id, name in source.classes.items()}
        if options.labels == "none":
            present = {}
        elif all(list(source.classes) == in_order(source.classes) for source in sources):
            present = {class_id: present[class_id] for class_id in in_order(present)}
        listed, from_dataset = _read_list(options.class_names, options) if options.class_names else ({}, False)
        self._names = {**stored, **present, **listed}
        self._everything, self._closed = list(listed or present), bool(listed)
        self._subset = None if options.classes is None else self._parse_subset(options.classes)
        self._keep = options.keep_labels
        numbered = self._everything
        if not from_dataset and not options.keep_labels:
            numbered = [
                one for one in numbered if (one in present or present.keys().isdisjoint(numbered)) and self._takes(one)
            ]
        self._numbers = {class_id: number for number, class_id in enumerate(dict.fromkeys([*stored, *numbered]))}

    @property
    def names(self) -> dict[str, str]:
        """By id, in label order."""
        return {class_id: self._names.get(class_id, class_id) for class_id in self._numbers}

    def resolve(self, label: int | str | None) -> tuple[int, str] | None:
        """The number and the name, or None for a class that is not taken."""
        if label is None:
            return (NO_LABEL, "") if self._subset is None else None
        if isinstance(label, str) and self._closed and label.isdecimal() and label not in self._everything:
            label = int(label)  # numbered folders, with a list of names in that order
        if isinstance(label, int) and not self._everything and not self._numbers:  # classes without names
            if self._subset is None or self._keep:
                return (label, "") if self._takes(str(label)) else None
            return (self._subset[str(label)], "") if self._takes(str(label)) else None
        if isinstance(label, int):
            by_place = self._closed and str(label) not in self._everything and label < len(self._everything)
            label = self._everything[label] if by_place else str(label)
        if not self._takes(label):
            return None
        if self._closed and label not in self._numbers and label not in self._everything:
            raise Rejected("unknown class", f"--class-names does not list {label!r}")
        return self._numbers.setdefault(label, len(self._numbers)), self._names.get(label, label)

    def _takes(self, class_id: str) -> bool:
        return self._subset is None or class_id in self._subset

    def _parse_subset(self, text: str) -> dict[str, int]:
        """Each id's place in the subset."""
        ids: list[str] = []
        for part in (part.strip() for part in text.split(",")):
            if re.fullmatch(r"\d+(-\d+)?", part):
                places = parse_numbers(part, "--classes")
                if self._everything and places[-1] >= len(self._everything):
                    raise OptionError(f"--classes {part}: the classes are numbered 0 to {len(self._everything) - 1}")
                ids += [self._everything[at] if self._everything else str(at) for at in places]
                continue
            named = [one for one in self._everything if part in (one, self._names[one])]
            if self._everything and not named:
                raise OptionError(f"--classes: there is no class {part!r}{did_you_mean(part, self._names.values())}")
            ids += named or [part]
        return {class_id: at for at, class_id in enumerate(sorted(set(ids), key=lambda one: (len(one), one)))}


def parse_numbers(text: str, flag: str) -> list[int]:
    """`30-32,281` is 30, 31 and 281: a range leaves out its end."""
    numbers: list[int] = []
    for part in filter(None, re.split(r"[,\s]+", text)):
        match = re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?", part)
        if not match or (match[2] and int(match[2]) <= int(match[1])):
            raise OptionError(f"{flag} takes numbers and ranges without their end, as in 30-32,281, not {part!r}")
        numbers += range(int(match[1]), int(match[2] or int(match[1]) + 1))
    return numbers


def _read_list(location: str, options: BuildOptions) -> tuple[dict[str, str], bool]:
    """Names by id, in label order, and whether they come from a dataset."""
    store = open_store(location, options.source_access)
    if not store.stat("") and store.stat(MANIFEST):
        manifest = find_manifest(store)[1]
        if not manifest.class_ids:
            raise OptionError(f"--class-names {store} has no named classes")
        return dict(zip(manifest.class_ids, manifest.class_names)), True
    lines = list(filter(None, lines_of(text_of(read_location(location, options.source_access), str(store), options))))
    pairs = [(match[1], match[2] or match[1]) for line in lines if (match := _ID_AND_NAME.fullmatch(line))]
    if len(pairs) == len(lines):
        pairs.sort(key=lambda pair: (len(pair[0]) * pair[0].isdecimal(), pair[0]))
    else:  # a name to a line, in label order
        pairs = classes_named(lines)
    if not pairs:
        raise OptionError(f"--class-names {store} is empty")
    return dict(pairs), False
