"""The manifest, which says what one version of a dataset holds, and how a reader finds the newest.

Each version has its manifest in versions/. manifest.json is a copy of the newest, and may lag behind for a moment or
after a kill. So a reader takes manifest.json and then looks for the next number, and never needs a listing.
"""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from itertools import count
from typing import Any, ClassVar, NamedTuple, TypeVar

from shardwriter.errors import AccessError, DamagedError, DatasetError, NotFoundError
from shardwriter.format.checksum import fingerprint
from shardwriter.format.names import (
    FOREIGN_FOLDER,
    KEY_LENGTH,
    MANIFEST,
    MARKER,
    REJECTS,
    inputs_name,
    rejects_name,
    version_name,
)
from shardwriter.format.needs import KNOWN_NEEDS
from shardwriter.format.sample import REGULARISATION
from shardwriter.storage import Store

T = TypeVar("T")

FORMAT = "shardwriter"
FORMAT_VERSION = 2
_NEW_IN_FORMAT_2 = ("dataset_version", "change", "columns", "removed", "needs", "inputs", "previous_table")


class Changes(NamedTuple):
    """What an update or an append did, in samples. A renamed file is one removed and one added.

    Attributes:
        added: The number of new samples.
        changed: The number of samples that were made again.
        removed: The number of samples that are gone.
    """

    added: int = 0
    changed: int = 0
    removed: int = 0


@dataclass(frozen=True)
class Change:
    """What the command that committed a version did.

    Attributes:
        command: The command, such as "build", "update" or "add". It is empty if an earlier release made the version.
        added: The number of new samples.
        changed: The number of samples that were made again.
        removed: The number of samples that are gone.
        fields_added: The fields that are new, or that were made anew.
        fields_dropped: The fields that are gone.
    """

    command: str = ""
    added: int = 0
    changed: int = 0
    removed: int = 0
    fields_added: list[str] = field(default_factory=list)
    fields_dropped: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Cleaned:
    """What `clean` leaves of a version. It keeps the number taken, so that no stale writer can commit it again."""

    dataset_version: int
    change: Change

    def to_text(self) -> str:
        return _text(FORMAT_VERSION, {"cleaned": True, **asdict(self)})


@dataclass(frozen=True)
class Manifest:
    """What a dataset holds. `build`, `index` and `info` return it.

    Attributes:
        samples: The number of samples.
        shards: The number of shards.
        bytes: The size of all the shards together.
        pattern: A brace pattern that names exactly the live shards.
        buckets: The number of samples of each size, by "WIDTHxHEIGHT", or under "any" where images keep their sizes.
        mean_aspect_error: How far an image's aspect is from its bucket's, on average. None without buckets.
        fields: What a `Loader` can be asked for.
        members: The suffixes of a sample's files in a tar.
        metadata: The JSON type of each metadata key.
        class_ids: Each class's id, such as a folder's name or a synset, in the order of their labels.
        class_names: Each class's name, in the same order.
        sources: What each source was taken for, by its name.
        rejects: The number of rejects for each reason.
        notes: Counts of things worth knowing, such as images without a caption.
        settings: The options that the dataset was built with.
        encoders: The identity of each encoder, by its name.
        table: The name of the shard table's file.
        files: The checksums of the files that the shard table does not cover.
        next_shard: Numbers below this are never given to another shard.
        repeats: Whether an epoch delivers some samples more than once.
        foreign: Whether another tool wrote the shards, and this only indexes them.
        longest_key: The length of the longest key.
        dataset_version: The number of this version. A fresh dataset has 1, and each change adds 1.
        change: What the command that committed this version did.
        columns: What `add` has stored beside the shards, by the name of each column.
        removed: The name of the file that lists the removed samples, or None if there are none.
        needs: The features that a release must know to read or change this version.
        inputs: The name of the file in which the last build noted its inputs.
        previous_table: The `table` of the version before this one, or None for the first.
        resolutions: The resolutions that the shards hold, ascending. It is empty unless they were built with some.
        caption_edits: The prefixes and the variants that its captions were given.
        format_version: The version of the format, which the file has under the key "version".
        changes: What an update or an append did. Only the manifest that it returns has this, and others have None.
    """

    samples: int
    shards: int
    bytes: int
    pattern: str
    buckets: dict[str, int]
    mean_aspect_error: float | None
    fields: list[str]
    members: list[str]
    metadata: dict[str, str]
    class_ids: list[str]
    class_names: list[str]
    sources: dict[str, str]
    rejects: dict[str, int]
    notes: dict[str, int]
    settings: dict[str, Any]
    encoders: dict[str, dict[str, Any]]
    table: str
    files: dict[str, str]
    next_shard: int
    repeats: bool = False
    foreign: bool = False
    longest_key: int = KEY_LENGTH
    dataset_version: int = 1
    change: Change = field(default_factory=Change)
    columns: dict[str, dict[str, Any]] = field(default_factory=dict)
    removed: str | None = None
    needs: list[str] = field(default_factory=list)
    inputs: str | None = None
    previous_table: str | None = None
    resolutions: list[int] = field(default_factory=list)
    caption_edits: list[dict[str, Any]] = field(default_factory=list)
    format_version: int = FORMAT_VERSION

    # No field, because it is not stored: only the manifest that an update or an append returns has it.
    changes: ClassVar[Changes | None] = None

    def with_changes(self, changes: Changes) -> "Manifest":
        manifest = replace(self)
        object.__setattr__(manifest, "changes", changes)
        return manifest

    @property
    def checksum(self) -> str:
        return fingerprint(self._content())

    @property
    def has_regularisation(self) -> bool:
        """Whether its samples say which of them are regularisation images."""
        return self.metadata.get(REGULARISATION) == "boolean"

    @property
    def inputs_ledger(self) -> str | None:
        """The name of the inputs ledger. Indexed shards have none."""
        if self.format_version == 1 and not self.foreign:
            return inputs_name(self.checksum)
        return self.inputs

    @property
    def rejects_copy(self) -> str | None:
        """The name of this version's own copy of rejects.jsonl, if it has any rejects."""
        return rejects_name(self.files[REJECTS]) if self.rejects else None

    def to_text(self) -> str:
        return _text(self.format_version, self._content())

    def _content(self) -> dict[str, Any]:
        left_out = ["format_version", *(_NEW_IN_FORMAT_2 if self.format_version == 1 else ())]
        if not self.resolutions:
            left_out.append("resolutions")
        if not self.caption_edits:
            left_out.append("caption_edits")
        return {key: value for key, value in asdict(self).items() if key not in left_out}

    @classmethod
    def read(cls, store: Store) -> "Manifest":
        """That of the newest version."""
        newest = cls.read_published(store)
        while later := cls.read_next(store, newest):
            newest = later
        if newest is None:
            if store.stat(MARKER):
                raise DatasetError(f"{store} is not finished: run the command that began it again")
            raise DatasetError(f"no dataset at {store}: {MANIFEST} is not there")
        return newest

    @classmethod
    def read_published(cls, store: Store) -> "Manifest | None":
        """manifest.json itself, or None if it is not there."""
        try:
            manifest = _parse(store, MANIFEST)
        except NotFoundError:
            return None
        except DamagedError as error:
            if not store.stat(version_name(1)):
                raise
            raise DamagedError(f"{error}; it is only a copy of the newest version, so you may delete it") from None
        return manifest if isinstance(manifest, Manifest) else None

    @classmethod
    def read_next(cls, store: Store, known: "Manifest | None") -> "Manifest | None":
        """The first version after `known` that has not been cleaned, or None if there is none."""
        found = (read_version(store, number) for number in count(known.dataset_version + 1 if known else 1))
        later = next(version for version in found if not isinstance(version, Cleaned))
        if known is None or later is None:
            return later
        if later.dataset_version == known.dataset_version + 1 and later.previous_table != known.table:
            raise DatasetError(
                f"{store.describe(version_name(later.dataset_version))} does not follow from {MANIFEST}. If a dataset "
                "was copied over another, copy it into an empty folder instead"
            )
        return later

    def at_version(self, store: Store, version: int | None) -> "Manifest":
        """The manifest of that version of the dataset whose newest this is. None stands for the newest."""
        if version is None or version == self.dataset_version:
            return self
        found = read_version(store, version) if 0 < version < self.dataset_version else None
        if found is None:
            raise DatasetError(f"{store} has no version {version}: the newest is {self.dataset_version}")
        if isinstance(found, Cleaned):
            raise cleaned_error(store, version)
        return found


def read_version(store: Store, number: int) -> Manifest | Cleaned | None:
    """None if no version has this number."""
    try:
        return _parse(store, version_name(number))
    except (NotFoundError, AccessError):  # S3 answers 403 for a missing file to those who may not list the bucket.
        return None


def cleaned_error(store: Store, version: int) -> DatasetError:
    return DatasetError(
        f"version {version} of {store} was deleted by `shardwriter clean`: open the newest, or another that "
        "`shardwriter info` lists"
    )


def _text(format_version: int, content: Mapping[str, Any]) -> str:
    whole = {"format": FORMAT, "version": format_version, **content, "checksum": fingerprint(content)}
    return json.dumps(whole, indent=1) + "\n"


def _parse(store: Store, name: str) -> Manifest | Cleaned:
    where = store.describe(name)
    try:
        content = json.loads(store.read(name))
    except ValueError as error:
        raise DamagedError(f"{where} is damaged: {error}") from error
    if not isinstance(content, dict) or content.pop("format", None) != FORMAT:
        raise DatasetError(f"{where} was not written by shardwriter")
    format_version = content.pop("version", None)
    if format_version not in (1, FORMAT_VERSION):
        raise DatasetError(
            f"{store} has format version {format_version} and this release reads versions up to {FORMAT_VERSION}: "
            "upgrade shardwriter"
        )
    stored_checksum = content.pop("checksum", None)
    if stored_checksum != fingerprint(content):
        raise DamagedError(f"{where} is damaged or was edited: its checksum does not match")
    if unknown := sorted(set(content.get("needs", ())) - KNOWN_NEEDS.keys()):
        raise DatasetError(f"{store} needs {', '.join(unknown)}, which this release lacks: upgrade shardwriter")

    content["change"] = _from_known_keys(Change, content.get("change", {}))
    if content.get("cleaned"):
        return _from_known_keys(Cleaned, content)
    return _from_known_keys(Manifest, {**content, "format_version": format_version})


def _from_known_keys(kind: type[T], content: Mapping[str, Any]) -> T:
    """A later release may add keys. Those that a reader must not ignore come with an entry in `needs`."""
    return kind(**{key: value for key, value in content.items() if key in kind.__annotations__})


def find_manifest(shards: Store, indexes: Store | None = None) -> tuple[Store, Manifest]:
    """The manifest and its folder. That of other people's shards is in a subfolder, or in `indexes`."""
    if indexes:
        return indexes, Manifest.read(indexes)
    try:
        manifest = Manifest.read(shards)
    except DatasetError:
        inner = shards.below(FOREIGN_FOLDER)
        if not inner.stat(MANIFEST) and not inner.stat(MARKER):
            raise
        return inner, Manifest.read(inner)
    if manifest.foreign:
        raise DatasetError(f"{shards} holds indexes only: pass the shards' folder, and this one as the index")
    return shards, manifest


def meaning_of(identity: Mapping[str, Any]) -> dict[str, Any]:
    """The part of an encoder's identity that must agree for its outputs to be used together."""
    ignored = ["precision", "fields", "reads", "spatial"]
    if "weights" in identity:  # The same weights may go by another name.
        ignored.append("model")
    return {key: value for key, value in identity.items() if key not in ignored}
