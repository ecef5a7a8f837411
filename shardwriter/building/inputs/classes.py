"""Which classes a build takes, and which number and name each gets."""

import re
from collections.abc import Collection, Mapping, Sequence

from shardwriter.building.inputs.class_list import ClassList, read_class_list
from shardwriter.errors import OptionError, Rejected, did_you_mean
from shardwriter.format.sample import NO_LABEL
from shardwriter.options import BuildOptions
from shardwriter.sources import Source
from shardwriter.sources.files import FilesSource
from shardwriter.sources.source import in_order

MAX_POSITIONS = 5_000_000
MAX_CLASS_RANGE = 1_000_000

_RANGE = re.compile(r"\d+(-\d+)?")


class Classes:
    def __init__(self, sources: Sequence[Source], options: BuildOptions, stored: Mapping[str, str]) -> None:
        """`stored` are the classes of the dataset that is being updated, which keep their numbers."""
        present = {class_id: name for source in sources for class_id, name in source.classes.items()}
        if all(list(source.classes) == in_order(source.classes) for source in sources):
            present = {class_id: present[class_id] for class_id in in_order(present)}
        known = {number for one in sources if isinstance(one, FilesSource) for number in one.label_numbers}
        known.update(number for number in map(_number_of, present) if number is not None)

        listed = read_class_list(options.class_names, options, present) if options.class_names else ClassList({}, "")
        if (
            listed.form == "names"
            and _counts_from_one(known, len(listed.names))
            and listed.names.keys().isdisjoint(present)
        ):
            listed = ClassList({str(number): name for number, name in enumerate(listed.names.values(), 1)}, "ids")
        self._listed, self._has_zero = listed, 0 in known
        self._by_place = listed.form != "ids" or not all(map(str.isdecimal, listed.names))
        self._aliases = listed.aliases()
        present = {self._aliased(class_id): name for class_id, name in present.items()}

        self._names = {**stored, **present, **listed.names}
        self._everything = list(listed.names or present)
        self._subset = None if options.classes is None else self._parse_subset(options.classes)
        self._has_bare_numbers = False
        self._keep = options.keep_labels
        numbered = self._everything
        if listed.form != "dataset" and not options.keep_labels:
            none_present = present.keys().isdisjoint(numbered)
            numbered = [one for one in numbered if (one in present or none_present) and self._takes(one)]
        self._numbers = {class_id: number for number, class_id in enumerate(dict.fromkeys([*stored, *numbered]))}

    @property
    def names(self) -> dict[str, str]:
        """By id, in label order."""
        return {class_id: self._names.get(class_id, class_id) for class_id in self._numbers}

    def resolve(self, label: int | str | None) -> tuple[int, str] | None:
        """The number and the name, or None for a class that is not taken."""
        if label is None:
            return (NO_LABEL, "") if self._subset is None else None
        if isinstance(label, int) and not self._everything and not self._numbers:  # classes without names
            self._has_bare_numbers = True
            if self._subset is None or self._keep:
                return (label, "") if self._takes(str(label)) else None
            return (self._subset[str(label)], "") if self._takes(str(label)) else None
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
        if str(number) in listed.names or not self._by_place:
            return str(number)
        if number == len(self._everything) and not self._has_zero:
            raise OptionError(
                f"--class-names has {number} names and there is a label {number}, so the labels may count from 1, "
                f"which would shift every name: give each line its number, as in '1 {self._names[self._everything[0]]}'"
            )
        return self._everything[number] if 0 <= number < len(self._everything) else str(number)

    def _aliased(self, class_id: str) -> str:
        return class_id if class_id in self._listed.names else self._aliases.get(class_id.strip("/"), class_id)

    def _takes(self, class_id: str) -> bool:
        return self._subset is None or class_id in self._subset

    def _parse_subset(self, text: str) -> dict[str, int]:
        """Each id's place in the subset."""
        ids: list[str] = []
        parts = [part.strip() for part in text.split(",")]
        parse_numbers(",".join(filter(_RANGE.fullmatch, parts)), "--classes", MAX_CLASS_RANGE)  # the limit is on all
        for part in parts:
            if _RANGE.fullmatch(part):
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


def parse_numbers(text: str, flag: str, limit: int = MAX_POSITIONS) -> list[int]:
    """`30-32,281` is 30, 31 and 281: a range leaves out its end."""
    numbers: list[int] = []
    for part in filter(None, re.split(r"[,\s]+", text)):
        match = re.fullmatch(r"(\d{1,18})(?:-(\d{1,18}))?", part)
        if not match or (match[2] and int(match[2]) <= int(match[1])):
            raise OptionError(f"{flag} takes numbers and ranges without their end, as in 30-32,281, not {part!r:.100}")
        more = range(int(match[1]), int(match[2] or int(match[1]) + 1))
        if len(numbers) + len(more) > limit:
            raise OptionError(f"with {part}, {flag} holds more than {limit:,} numbers, which is the limit")
        numbers += more
    return numbers


def _counts_from_one(numbers: Collection[int], classes: int) -> bool:
    return classes in numbers and 0 not in numbers


def _number_of(class_id: str) -> int | None:
    return int(class_id) if class_id.isdecimal() and len(class_id) <= 18 else None
