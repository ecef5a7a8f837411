"""Finds the samples in one of other people's WebDataset shards, for `build` and `index` alike.

Members that stand side by side and share a key are one sample. Here each gets its part: the image, a
caption, the label, or a member that is simply kept. `format/foreign.py` says what they then mean.

The member `00017.depth.png` has the key `00017`, the suffix `depth.png` and the field `depth`. The field of
`00017.jpg` is empty. A picture is a member of any image format, and the image is the picture that the sample is about.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import lru_cache
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

from shardwriter.errors import DamagedError, OptionError, Rejected
from shardwriter.format import foreign
from shardwriter.format.captions import MAX_SIDECAR_BYTES
from shardwriter.format.foreign import CAPTION_MEMBERS, LABEL_MEMBERS, Description, Reading
from shardwriter.format.json_values import MAX_RECORD_BYTES
from shardwriter.format.sample import COMPANIONS, JSON_CAPTIONS
from shardwriter.format.tar_reader import TarMember
from shardwriter.imaging.formats import EXTENSIONS, MAX_FILE_BYTES
from shardwriter.sources.trees.tree import HIDDEN_IMAGES, Read, is_hidden_image, refusal
from shardwriter.storage.hidden import is_hidden_path

# The first samples of a shard show which members are usual in it.
_FIRST_SAMPLES, _FIRST_BYTES = 32, 16 << 20
_TEXT_MEMBERS = (*CAPTION_MEMBERS, *LABEL_MEMBERS, "json")
_SIDECARS = ("txt", "caption", "json", "cls")
_AS_PLAIN_TARS = "`shardwriter build --source-type tar`"


class Member(NamedTuple):
    suffix: str  # as in the tar, in lower case
    offset: int
    size: int
    read: Read  # its bytes as they are stored

    def content(self) -> bytes:
        if self.suffix.endswith(".gz"):
            return foreign.gunzipped(self.read(), f"its {self.suffix}", _limit(self.suffix))
        return self.read()


class ShardSample(NamedTuple):
    key: str
    image: Member | None
    texts: dict[str, Member]  # those that `described` comes from, by their usual suffixes
    others: dict[str, Member]
    described: Description

    @property
    def path(self) -> str:
        return f"{self.key}.{self.image.suffix}" if self.image else self.key

    def no_image(self) -> "BadSample":
        found = ", ".join(member.suffix for member in (*self.texts.values(), *self.others.values()))
        return BadSample(self.key, Rejected("no image", f"its members are {found}; --image-column names the image"))


class BadSample(NamedTuple):
    path: str
    rejected: Rejected


class _Group(NamedTuple):
    """Members that stand side by side and share a key."""

    key: str
    members: dict[str, Member]  # the first of each suffix, without .gz
    counts: Counter[str]  # how many there are of each suffix


def split_name(name: str) -> tuple[str, str]:
    """The key, which ends at the first dot of the base name, and the suffix."""
    folder, slash, base = name.removeprefix("./").rpartition("/")
    stem, _, suffix = base.partition(".")
    return folder + slash + stem, suffix.lower()


def is_picture(suffix: str) -> bool:
    return suffix.rpartition(".")[2] in EXTENSIONS


def is_main_picture(suffix: str) -> bool:
    """`jpg` and `image.png` are plainly the image, and `depth.png` is not."""
    return is_picture(suffix) and _field(suffix) in ("", "image", "img")


class ShardSamples:
    """Iterating gives each sample or why it is none. What is no member of any sample is counted in `notes`."""

    def __init__(
        self,
        members: Iterable[TarMember],
        reader: Callable[[TarMember], Read],
        shard: str,
        reading: Reading,
        companions: Collection[str] = (),
    ) -> None:
        """`reader` is called for a member before the next one is asked for. `companions` name masks and the like."""
        self._members, self._reader, self._shard, self._reading = members, reader, shard, reading
        self._never_images = {*COMPANIONS, *(name.lower() for name in companions)}
        self._seen: dict[str, frozenset[str]] = {}  # the suffixes of each sample so far, by key
        self._has_two_formats = False  # whether most samples have, say, both a jpg and a png
        self._duplicates: Counter[str] = Counter()  # by key
        self.notes: Counter[str] = Counter()

    def __iter__(self) -> Iterator[ShardSample | BadSample]:
        groups = self._groups()
        first, damage = _first_groups(groups)
        fields = Counter(field for group in first for field in set(map(_field, group.members)))
        usual = {field for field, count in fields.items() if count > len(first) / 2}
        with_two_formats = [group.key for group in first if len(_plain_pictures(group.members)) > 1]
        self._has_two_formats = len(with_two_formats) > len(first) / 2
        for group in first:
            self._note_companions(group.members)
        for group in first:
            yield from self._samples(group, usual)
        if damage:
            raise damage
        del first  # Their members may have been read, and need not stay in memory for the rest of the shard.
        for group in groups:
            yield from self._samples(group, usual)

    def _groups(self) -> Iterator[_Group]:
        for key, named in groupby(self._with_keys(), itemgetter(0)):
            group = _Group(key, {}, Counter())
            for _, member in named:
                suffix = member.suffix.removesuffix(".gz")
                group.members.setdefault(suffix, member)
                group.counts[suffix] += 1
            _name_sidecars_plainly(group.members)
            yield group

    def _with_keys(self) -> Iterator[tuple[str, Member]]:
        for member in self._members:
            name = member.name.removeprefix("./")
            key, suffix = split_name(name)
            if is_hidden_path(name):
                self.notes[HIDDEN_IMAGES] += int(is_hidden_image(name))
            elif not suffix:
                self.notes["members without a suffix skipped"] += 1
            else:
                yield key, Member(suffix, member.offset, member.size, self._read_of(member, suffix))

    def _read_of(self, member: TarMember, suffix: str) -> Read:
        if member.link:
            return refusal("unreadable", f"its {suffix} is a link, which only {_AS_PLAIN_TARS} follows")
        if member.size > _limit(suffix):
            return refusal("too large", f"its {suffix} has {member.size:,} bytes, and the limit is {_limit(suffix):,}")
        return self._reader(member)

    def _samples(self, group: _Group, usual: Collection[str]) -> Iterator[ShardSample | BadSample]:
        """A group is one sample, unless its key is repeated or its images have dots in their names."""
        copies = max(group.counts.values())
        if min(group.counts.values()) < copies:
            for _ in range(copies):
                detail = f"{group.key} comes {copies} times side by side, and its members do not pair up"
                yield self._duplicate(group.key, detail)
            return
        for key, members in self._split_dotted_names(group.key, group.members, usual):
            self._note_companions(members)
            second_images = self._take_second_images(members)
            yield self._sample(key, members)
            for suffix in second_images:
                yield self._duplicate(key, f"{key}.{suffix} is a second image of that key; {_AS_PLAIN_TARS} takes both")
            for _ in range(copies - 1):
                yield self._duplicate(key, f"{key} comes twice in the shard")

    def _take_second_images(self, members: dict[str, Member]) -> list[str]:
        """`a.png` beside `a.jpg` is another image, unless most samples have both. It goes, and `a.png.txt` with it."""
        if self._has_two_formats or self._reading.image_column:
            return []
        second_images = _plain_pictures(members)[1:]
        if second_images:
            for suffix in list(members):
                if suffix.partition(".")[0] in second_images:
                    del members[suffix]
        return second_images

    def _split_dotted_names(
        self, key: str, members: dict[str, Member], usual: Collection[str]
    ) -> list[tuple[str, dict[str, Member]]]:
        """`v1.5.png` with `v1.5.txt` is an image whose name has a dot, unless most samples have such members."""
        unusual = [field for field in map(_field, filter(is_picture, members)) if field and field not in usual]
        if not unusual or len(members) == 1:
            return [(key, members)]
        all_dotted = all("." in suffix for suffix in members)
        samples = []
        for field in dict.fromkeys(unusual):
            stands_alone = all_dotted or _has_sidecar(field, members)
            if stands_alone and field not in self._never_images and not self._is_named(field):
                samples.append((f"{key}.{field}", _take_field(field, members)))
        return [(key, members), *samples] if members else samples

    def _is_named(self, field: str) -> bool:
        """Whether --image-column names it."""
        named = (self._reading.image_column or "").lower()
        return field in (named, _field(named))

    def _note_companions(self, members: Collection[str]) -> None:
        """A picture that stands beside the image in some samples cannot stand in for a missing one."""
        if len(members) > 1 and any(map(is_main_picture, members)):
            fields = filter(None, map(_field, filter(is_picture, members)))
            self._never_images.update(field for field in fields if not _has_sidecar(field, members))

    def _sample(self, key: str, members: dict[str, Member]) -> ShardSample | BadSample:
        suffixes = frozenset(members)
        earlier = self._seen.get(key)
        if earlier is not None:
            both_pictures = any(map(is_picture, earlier)) and any(map(is_picture, suffixes))
            if earlier.isdisjoint(suffixes) and not both_pictures:
                raise OptionError(
                    f"the members of {key} in {self._shard} are not side by side, so it is no WebDataset shard: "
                    f"{_AS_PLAIN_TARS} takes them in any order"
                )
            return self._duplicate(key, f"{key} comes twice in the shard")
        self._seen[key] = _interned(suffixes)

        image_suffix = self._image_suffix(key, members)
        image = members.pop(image_suffix) if image_suffix else None
        texts = self._take_texts(members, _field(image_suffix or ""))
        try:
            described = foreign.describe({suffix: one.content() for suffix, one in texts.items()}, self._reading)
        except Rejected as rejected:
            return BadSample(f"{key}.{image.suffix}" if image else key, rejected)
        except OptionError as error:
            raise OptionError(f"{key} in {self._shard}: {error}") from None
        if image:
            self._note_captions(described.captions, members)
            self._note_label(described)
        return ShardSample(key, image, texts, members, described)

    def _duplicate(self, key: str, detail: str) -> BadSample:
        self._duplicates[key] += 1
        return BadSample(f"{key}#{self._duplicates[key]}", Rejected("duplicate id", detail))

    def _image_suffix(self, key: str, members: Collection[str]) -> str | None:
        pictures = sorted(filter(is_picture, members))
        named = self._reading.image_column
        if named:
            return _named_member(pictures, named) or _named_member(members, named)
        for suffix in pictures:
            if is_main_picture(suffix):
                return suffix
        pictures = [one for one in pictures if self._never_images.isdisjoint((one, _field(one)))]
        if len(pictures) > 1:
            raise OptionError(
                f"{key} in {self._shard} has the pictures {', '.join(pictures)}: name the image with --image-column "
                "(a build also needs --drop for each picture that only some samples have), "
                f"or take every picture as a sample with {_AS_PLAIN_TARS}"
            )
        return pictures[0] if pictures else None

    def _take_texts(self, members: dict[str, Member], image_field: str) -> dict[str, Member]:
        """Moves the captions, the label and the JSON out of `members`, under their usual suffixes."""
        caption_column, label_column = self._reading.caption_column, self._reading.label_column
        texts = {}
        named_caption = caption_column and _named_member(members, caption_column)
        if named_caption:
            texts[JSON_CAPTIONS if named_caption.endswith(".json") else "txt"] = members.pop(named_caption)
        named_label = label_column and _named_member(members, label_column)
        if named_label:
            texts["cls"] = members.pop(named_label)
        if image_field:  # input.txt goes with input.jpg.
            for suffix in _SIDECARS:
                if suffix not in members and f"{image_field}.{suffix}" in members:
                    members[suffix] = members.pop(f"{image_field}.{suffix}")

        if caption_column is None:
            texts |= {suffix: members.pop(suffix) for suffix in CAPTION_MEMBERS if suffix in members}
        elif "txt" in members:
            members["other_caption.txt"] = members.pop("txt")
        if label_column is None:
            for suffix in LABEL_MEMBERS:
                if suffix in members:
                    texts["cls"] = members.pop(suffix)
                    break
        members.pop("cls", None)  # If it is still there, another label was asked for.
        if "json" in members:
            texts["json"] = members.pop("json")
        return texts

    def _note_captions(self, captions: list[str], others: Collection[str]) -> None:
        if captions and "\n" in captions[0] and self._reading.caption_per == "auto":
            self.notes["captions of several lines, which --caption-per line would split"] += 1
        if not captions and self._reading.caption_column is None:
            for suffix in (one for one in others if one.endswith(".txt")):
                self.notes[f"images without a caption, for which --caption-column {suffix} would give one"] += 1

    def _note_label(self, described: Description) -> None:
        if described.label is None and self._reading.label_column is None:
            key = foreign.usual_label_key(described.record)
            if key and isinstance(described.record[key], str):
                self.notes[f"images without a label, for which --label-column {key} would give one"] += 1


def _first_groups(groups: Iterator[_Group]) -> tuple[list[_Group], DamagedError | None]:
    """Damage is handed back, so that the sound samples before it are taken first."""
    first, size = [], 0
    try:
        for group in groups:
            first.append(group)
            size += sum(member.size for member in group.members.values())
            if len(first) == _FIRST_SAMPLES or size >= _FIRST_BYTES:
                break
    except DamagedError as damage:
        return first, damage
    return first, None


def _take_field(field: str, members: dict[str, Member]) -> dict[str, Member]:
    """Moves the members of one field out of `members`, and takes the field off their suffixes."""
    prefix = f"{field}."
    taken = {}
    for suffix in list(members):
        if _field(suffix) == field:
            member = members.pop(suffix)
            taken[suffix.removeprefix(prefix)] = member._replace(suffix=member.suffix[len(prefix) :])
    return taken


def _plain_pictures(suffixes: Collection[str]) -> list[str]:
    """Those without a field, such as `jpg`."""
    return sorted(EXTENSIONS.intersection(suffixes))


def _has_sidecar(field: str, suffixes: Collection[str]) -> bool:
    return any(f"{field}.{sidecar}" in suffixes for sidecar in _SIDECARS)


def _name_sidecars_plainly(members: dict[str, Member]) -> None:
    """`a.jpg.txt` is the `txt` of `a.jpg`."""
    for suffix in [one for one in members if "." in one]:
        picture, _, sidecar = suffix.rpartition(".")
        if sidecar not in _SIDECARS or not is_picture(picture) or picture not in members:
            continue
        plain = f"{_field(picture)}.{sidecar}".removeprefix(".")
        is_of_a_second_image = picture in _plain_pictures(members)[1:]
        if plain not in members and not is_of_a_second_image:
            members[plain] = members.pop(suffix)


def _named_member(suffixes: Collection[str], name: str) -> str | None:
    """An option names `outputs.txt` by that, or as `outputs`."""
    name = name.lower().removesuffix(".gz")
    if name == "none":
        return None
    if name in suffixes:
        return name
    return next((suffix for suffix in suffixes if _field(suffix) == name), None)


def _field(suffix: str) -> str:
    """`depth` of `depth.png`, and nothing of `png`."""
    return suffix.rpartition(".")[0]


def _limit(suffix: str) -> int:
    """How many bytes a member may have."""
    field, _, extension = suffix.removesuffix(".gz").rpartition(".")
    if extension not in _TEXT_MEMBERS:
        return MAX_FILE_BYTES
    return MAX_RECORD_BYTES if field or extension == "json" else MAX_SIDECAR_BYTES


@lru_cache(maxsize=64)
def _interned(suffixes: frozenset[str]) -> frozenset[str]:
    """Samples with the same members share one set."""
    return suffixes
