"""manifest.json. It is written last, so a folder that has one holds a whole dataset."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, ClassVar, NamedTuple

from shardwriter.errors import DamagedError, DatasetError, NotFoundError
from shardwriter.format.checksum import fingerprint
from shardwriter.format.names import FOREIGN_FOLDER, KEY_LENGTH, MANIFEST, MARKER
from shardwriter.storage import Store

FORMAT = "shardwriter"
VERSION = 1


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
        columns: What each column holds and was made from, by its name.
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
    columns: dict[str, dict[str, Any]] = field(default_factory=dict)

    # No field, because it is not stored: only the manifest that an update or an append returns has it.
    changes: ClassVar[Changes | None] = None

    def with_changes(self, changes: Changes) -> "Manifest":
        manifest = replace(self)
        object.__setattr__(manifest, "changes", changes)
        return manifest

    @property
    def checksum(self) -> str:
        return fingerprint(self._stored())

    def _stored(self) -> dict[str, Any]:
        """A manifest from before there were columns keeps its checksum."""
        return {key: value for key, value in asdict(self).items() if key != "columns" or value}

    def to_text(self) -> str:
        content = {"format": FORMAT, "version": VERSION, **self._stored(), "checksum": self.checksum}
        return json.dumps(content, indent=1) + "\n"

    @classmethod
    def read(cls, store: Store) -> "Manifest":
        where = store.describe(MANIFEST)
        try:
            content = json.loads(store.read(MANIFEST))
        except NotFoundError:
            if store.stat(MARKER):
                raise DatasetError(f"{store} is not finished: run the command that began it again") from None
            raise DatasetError(f"no dataset at {store}: {MANIFEST} is not there") from None
        except ValueError as error:
            raise DamagedError(f"{where} is damaged: {error}") from error
        if not isinstance(content, dict) or content.pop("format", None) != FORMAT:
            raise DatasetError(f"{where} was not written by shardwriter")
        version = content.pop("version", None)
        if version != VERSION:
            raise DatasetError(
                f"{store} has format version {version} and this release reads version {VERSION}: upgrade shardwriter"
            )
        stored_checksum = content.pop("checksum", None)
        if stored_checksum != fingerprint(content):
            raise DamagedError(f"{where} is damaged or was edited: its checksum does not match")
        return cls(**content)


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
