"""Which classes a build takes, and which number and name each gets.

A record's label is a number or the *id* of a class, such as a folder's name or a synset. Classes are numbered in this
order: those that the dataset has already, then those that --class-names or the sources list ahead, and then any that
turn up among the records. Labels that are bare numbers, with no names anywhere, stay as they are.
"""

import copy
import re
from collections.abc import Collection, Mapping, Sequence

from shardwriter.building.inputs.class_list import ClassList, read_class_list
from shardwriter.errors import OptionError, Rejected, did_you_mean
from shardwriter.format.checksum import fingerprint
from shardwriter.format.sample import NO_LABEL
from shardwriter.options import ClassOptions, SourceOptions
from shardwriter.sources import Source
from shardwriter.sources.files import FilesSource
from shardwriter.sources.source import in_order

MAX_POSITIONS = 5_000_000
MAX_CLASS_RANGE = 1_000_000

_RANGE = re.compile(r"\d+(-\d+)?")


class Classes:
    def __init__(
        self, sources: Sequence[Source], options: ClassOptions, reading: SourceOptions, stored: Mapping[str, str]
    ) -> None:
        """`reading` says how --class-names is read. `stored` are the dataset's classes, which keep their numbers."""
        present = _classes_of(sources)
        label_numbers = _label_numbers(sources, present)
        listed = ClassList({}, "")
        if options.class_names:
            listed = read_class_list(options.class_names, reading, present)
        if listed.form == "names" and _count_from_one(label_numbers, listed, present):
            listed = ClassList({str(number): name for number, name in enumerate(listed.names.values(), 1)}, "ids")

        self._listed = listed
        self._aliases = listed.aliases()
        self._has_label_zero = 0 in label_numbers
        # A label that is a number means a place in the list, unless the list has numbers of its own.
        self._numbers_are_places = listed.form != "ids" or not all(map(str.isdecimal, listed.names))
        self._keep_labels = options.keep_labels
        self._has_bare_numbers = False

        present = {self._aliased(class_id): name for class_id, name in present.items()}
        self._names = {**stored, **present, **listed.names}
        self._known_ids = list(listed.names or present)
        self._subset = None if options.classes is None else self._parse_subset(options.classes)
        in_label_order = dict.fromkeys([*stored, *self._ids_to_number(present)])
        self._numbers = {class_id: number for number, class_id in enumerate(in_label_order)}

    def _ids_to_number(self, present: Collection[str]) -> list[str]:
        """Those that are taken and that the sources have, unless each class is to keep its place among all."""
        if self._listed.form == "dataset" or self._keep_labels:
            return self._known_ids
        # Where the sources name none of the listed classes, their labels are numbers, and any may turn up.
        in_sources = [class_id for class_id in self._known_ids if class_id in present] or self._known_ids
        return [class_id for class_id in in_sources if self._takes(class_id)]

    def copy(self) -> "Classes":
        """One that numbers further classes apart from this one."""
        other = copy.copy(self)
        other._numbers = dict(self._numbers)
        return other

    def mark(self) -> str:
        """A fingerprint of what --class-names and --classes make of a label."""
        listed = self._listed
        return fingerprint(
            [list(listed.names.items()), listed.form, self._subset, listed.names and self._has_label_zero]
        )

    @property
    def names(self) -> dict[str, str]:
        """By id, in label order."""
        return {class_id: self._names.get(class_id, class_id) for class_id in self._numbers}

    def resolve(self, label: int | str | None) -> tuple[int, str] | None:
        """The number and the name, or None for a class that is not taken. A new class gets the next number."""
        if label is None:
            return (NO_LABEL, "") if self._subset is None else None
        if isinstance(label, int) and not self._known_ids and not self._numbers:
            self._has_bare_numbers = True
            if self._subset is None:
                return label, ""
            if str(label) not in self._subset:
                return None
            return label if self._keep_labels else self._subset[str(label)], ""
        if self._has_bare_numbers:
            raise OptionError(
                f"the labels are numbers and then the name {label!r}, which would share a number with one of them: "
                "list the classes with --class-names, or pass --labels none"
            )
        class_id = self._listed_id(label) if self._listed.names else str(label)
        if not self._takes(class_id):
            return None
        if self._listed.names and class_id not in self._numbers and class_id not in self._listed.names:
            raise Rejected("unknown class", f"--class-names does not list {class_id!r}")
        return self._numbers.setdefault(class_id, len(self._numbers)), self._names.get(class_id, class_id)

    def _listed_id(self, label: int | str) -> str:
        """The class of --class-names that a label means: by its id, its name, or its place in the list."""
        listed, text = self._listed, str(label)
        if text in listed.names:
            return text
        number = label if isinstance(label, int) else _number_of(label)
        if number is None:
            return self._aliased(text)
        if str(number) in listed.names or not self._numbers_are_places:
            return str(number)
        if number == len(self._known_ids) and not self._has_label_zero:
            raise OptionError(
                f"--class-names has {number} names and there is a label {number}, so the labels may count from 1, "
                f"which would shift every name: give each line its number, as in '1 {self._names[self._known_ids[0]]}'"
            )
        return self._known_ids[number] if 0 <= number < len(self._known_ids) else str(number)

    def _aliased(self, class_id: str) -> str:
        return class_id if class_id in self._listed.names else self._aliases.get(class_id.strip("/"), class_id)

    def _takes(self, class_id: str) -> bool:
        return self._subset is None or class_id in self._subset

    def _parse_subset(self, text: str) -> dict[str, int]:
        """Each id's place in the subset."""
        ids: list[str] = []
        parts = [part.strip() for part in text.split(",")]
        # The limit holds for all ranges together, so they are first parsed as one.
        parse_numbers(",".join(filter(_RANGE.fullmatch, parts)), "--classes", MAX_CLASS_RANGE)
        for part in parts:
            if _RANGE.fullmatch(part):
                places = parse_numbers(part, "--classes")
                if self._known_ids and places[-1] >= len(self._known_ids):
                    raise OptionError(f"--classes {part}: the classes are numbered 0 to {len(self._known_ids) - 1}")
                ids += [self._known_ids[at] if self._known_ids else str(at) for at in places]
                continue
            named = [one for one in self._known_ids if part in (one, self._names[one])]
            if self._known_ids and not named:
                raise OptionError(f"--classes: there is no class {part!r}{did_you_mean(part, self._names.values())}")
            ids += named or [part]
        by_value = sorted(set(ids), key=lambda class_id: (len(class_id), class_id))
        return {class_id: place for place, class_id in enumerate(by_value)}


def parse_numbers(text: str, flag: str, limit: int = MAX_POSITIONS) -> list[int]:
    """`30-32,281` is 30, 31 and 281: a range leaves out its end."""
    numbers: list[int] = []
    for part in filter(None, re.split(r"[,\s]+", text)):
        match = re.fullmatch(r"(\d{1,18})(?:-(\d{1,18}))?", part)
        if not match or (match[2] and int(match[2]) <= int(match[1])):
            raise OptionError(f"{flag} takes numbers and ranges without their end, as in 30-32,281, not {part!r:.100}")
        start = int(match[1])
        more = range(start, int(match[2]) if match[2] else start + 1)
        if len(numbers) + len(more) > limit:
            raise OptionError(f"with {part}, {flag} holds more than {limit:,} numbers, which is the limit")
        numbers += more
    return numbers


def _classes_of(sources: Sequence[Source]) -> dict[str, str]:
    """The name by id of each class that the sources know of ahead. They are sorted, unless a source has an order."""
    present = {class_id: name for source in sources for class_id, name in source.classes.items()}
    if all(list(source.classes) == in_order(source.classes) for source in sources):
        return {class_id: present[class_id] for class_id in in_order(present)}
    return present


def _label_numbers(sources: Sequence[Source], class_ids: Collection[str]) -> set[int]:
    """The numbers that the sources are known to use as labels."""
    numbers = {number for number in map(_number_of, class_ids) if number is not None}
    for source in sources:
        if isinstance(source, FilesSource):
            numbers.update(source.label_numbers)
    return numbers


def _count_from_one(label_numbers: Collection[int], listed: ClassList, present: Collection[str]) -> bool:
    """Whether the labels go from 1 to the number of listed names."""
    return len(listed.names) in label_numbers and 0 not in label_numbers and listed.names.keys().isdisjoint(present)


def _number_of(class_id: str) -> int | None:
    return int(class_id) if class_id.isdecimal() and len(class_id) <= 18 else None
