"""Which fields a batch is made from and which it ends up holding, settled before anything is read.

A loader starts a `Schema` from its datasets and `fields=`, and hands it to each transform's `check` in turn. There a
transform asks for the fields that it reads, announces those that it adds, and says how it changes the image or the
caption. Whatever would train on mismatched data, such as a cropped image beside its uncropped latent, is refused at
that point. The result is a `BatchSpec`, which no longer changes and can be sent to a worker process.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from shardwriter.errors import OptionError, did_you_mean
from shardwriter.format.dataset import StoredDataset
from shardwriter.format.fields import (
    KNOWN_FIELDS,
    REGULARISATION_FIELD,
    RESOLUTION_FIELD,
    SIZE_FIELDS,
    Field,
    Kind,
    Origin,
    stored_fields,
)
from shardwriter.format.manifest import Manifest, meaning_of
from shardwriter.format.metadata_keys import type_of_key
from shardwriter.format.needs import has_references
from shardwriter.format.sample import REGULARISATION
from shardwriter.imaging.formats import EXTENSIONS

ALWAYS_PRESENT = tuple(name for name, field in KNOWN_FIELDS.items() if field.origin is Origin.LOADER)


@dataclass(frozen=True)
class BatchSpec:
    """What all the batches of one loader have in common."""

    loaded: Mapping[str, Field]  # the fields that come from the dataset
    # Those, the ones that transforms have announced, and the known ones, which a function may add unannounced.
    possible: Mapping[str, Field]
    hidden: frozenset[str]  # the fields that are there for a transform, and are not handed over
    empty_caption: Mapping[str, np.ndarray]  # the value of each per-caption field for the empty caption

    @cached_property
    def size_fields(self) -> list[str]:
        return [name for name in self.loaded if name in SIZE_FIELDS]

    @cached_property
    def spatial_fields(self) -> list[str]:
        """The cached fields that are laid out like the stored image."""
        return [name for name, field in self.loaded.items() if field.spatial]

    @cached_property
    def picture_names(self) -> frozenset[str]:
        return frozenset(name for name, field in self.possible.items() if field.is_picture)

    @cached_property
    def reference_names(self) -> frozenset[str]:
        return frozenset(name for name, field in self.loaded.items() if field.per_reference)

    @cached_property
    def embedding_names(self) -> frozenset[str]:
        return frozenset(name for name, field in self.possible.items() if field.embedding)


class Schema:
    """The fields of a batch as one transform will find them. `Transform.check` gets it.

    A method that takes `transform` uses it to name the culprit in an error, so pass `self`.

    Attributes:
        any_size: The images of a batch may differ in size. A transform that gives them one size sets it to False.
        floats: The pictures hold floats and no longer uint8. A transform that converts them sets it to True.
    """

    def __init__(
        self,
        datasets: Sequence[StoredDataset],
        fields: Sequence[str] | None,
        any_size: bool,
        has_resolutions: bool = False,
        pads_to_longest: bool = False,
    ) -> None:
        if isinstance(fields, str):
            raise OptionError(f"fields= takes a list, such as [{fields!r}]")
        self._datasets = datasets
        self._fields_by_dataset = [stored_fields(dataset.manifest) for dataset in datasets]
        if has_resolutions:
            for of_dataset in self._fields_by_dataset:
                of_dataset[RESOLUTION_FIELD.name] = RESOLUTION_FIELD
        if any(dataset.manifest.has_regularisation for dataset in datasets) or REGULARISATION in (fields or ()):
            for of_dataset in self._fields_by_dataset:
                of_dataset.setdefault(REGULARISATION, REGULARISATION_FIELD)  # It is false in one that has none.
        _share_reference_fields(datasets, self._fields_by_dataset)
        self._stored = _common_fields(self._fields_by_dataset)
        if pads_to_longest:
            self._stored = {name: _padded_to_longest(field) for name, field in self._stored.items()}
        self.empty_caption = _empty_caption_of(datasets)

        self.default_fields = fields is None
        if fields is None:
            fields = [name for name, field in self._stored.items() if not field.on_request]
        self._loaded = {name: self._stored[name] for name in fields if name in self._stored}
        self._present = dict(self._loaded)
        self._hidden: set[str] = set()
        # These were asked for and are not stored, so a transform has to add them.
        self.missing = [name for name in fields if name not in self._stored and name not in ALWAYS_PRESENT]

        self.any_size = any_size
        self.floats = False
        self.tokenized = False
        self.picks_caption = False  # A caption other than the first may be delivered.
        self.has_function = False  # A user's function has run, which may add any field.
        self.flipped_fields: dict[str, str] = {}  # what a flipped sample reads in place of a field
        self.new_names: dict[str, str] = {}  # what fields are called when they are handed over
        self._mirrored_by: object | None = None
        # Which fields each earlier transform has made unusable, in case a later one asks for such a field.
        self._ruled_out: list[tuple[object, Callable[[Field], bool]]] = []

    # What there is

    @property
    def present(self) -> Mapping[str, Field]:
        """The fields that the batch has at this point, by name, apart from `key` and `padding`."""
        return self._present

    @property
    def visible(self) -> list[str]:
        """The names of the fields that would be handed to the trainer at this point."""
        return [*ALWAYS_PRESENT, *(name for name in self._present if name not in self._hidden)]

    @property
    def pictures(self) -> list[str]:
        """The names of the image and of the pictures that move with it."""
        return self.names_where(lambda field: field.moves_with_image)

    def names_where(self, test: Callable[[Field], bool]) -> list[str]:
        """The names of the present fields that pass `test`."""
        return [name for name, field in self._present.items() if test(field)]

    # What a transform reads and adds

    def need(self, name: str, transform: object, fix: str = "") -> None:
        """Makes sure that the batch has a field. Unless `fields=` names it, the trainer does not get it.

        Args:
            name: A field that the dataset stores, or that an earlier transform has added.
            transform: The transform that needs it.
            fix: What the error tells the user to do if there is no such field.
        """
        self.find_later_keys([name])
        if name in self._present or name in ALWAYS_PRESENT:
            return
        if name not in self._stored:
            advice = f": {fix}" if fix else ""
            raise OptionError(f"{transform} needs the field {name!r}, which is not there{advice}")
        field = self._stored[name]
        for earlier, is_unusable in self._ruled_out:
            if is_unusable(field):
                raise OptionError(f"{transform} needs the cached {name}, which would not match after {earlier}")
        self._loaded[name] = self._present[name] = field
        self._hidden.add(name)
        if self._mirrored_by is not None:
            self._read_mirrors(self._mirrored_by)

    def need_uint8_image(self, transform: object) -> None:
        """Makes sure that the batch has the image, and that no earlier transform has turned it into floats."""
        self.need("image", transform, "build with an --image-format other than none")
        if self.floats:
            raise OptionError(f"{transform} works on uint8 pixels: put it before ToFloat")

    def add(self, name: str, like: str | None = None) -> None:
        """Announces a field that the transform adds, so that `fields=` and later transforms can name it.

        Args:
            name: The new field.
            like: For a new picture, the one that it is treated like: "image", "conditioning" or "mask". Later
                transforms then crop, flip and convert it too, and the trainer gets it with its channels first.
        """
        if name in self._present:
            advice = ": pass fields= without the stored one" if name in self._loaded else ""
            raise OptionError(f"two fields would have the name {name!r}{advice}")
        pictures = [field.name for field in KNOWN_FIELDS.values() if field.is_picture]
        if like is not None and like not in pictures:
            raise OptionError(f"like= takes one of {', '.join(pictures)}, not {like!r}")
        model = KNOWN_FIELDS.get(like or name, Field(name, Kind.ARRAY))
        self._present[name] = replace(model, name=name, origin=Origin.TRANSFORM)
        self.missing = [other for other in self.missing if other != name]

    def hide(self, *names: str) -> None:
        """Keeps fields from the trainer. Later transforms still find them."""
        self._hidden.update(name for name in names if name in self._present)

    # What a transform changes

    def will_reframe(self, transform: object) -> None:
        """Announces a crop or a resize through `Batch.reframe`, and refuses the fields that could not follow it."""
        self.refuse_spatial(transform, "which shows the whole stored image at its stored size")
        self.refuse_other_sizes(transform)
        self.need_uint8_image(transform)

    def will_mirror(self, transform: object) -> None:
        """Announces flips through `Choices.flipped` and `Batch.mirror`, and refuses the fields that cannot flip."""
        self._rule_out(lambda field: field.sees_references, transform, "which saw the references as they are stored")
        self._mirrored_by = transform
        self._read_mirrors(transform)

    def will_edit_caption(self, transform: object, fix: str = "") -> None:
        """Announces changes to the text of `caption`, and refuses the features and tokens of the unchanged text.

        Args:
            transform: The transform that changes it.
            fix: What the error offers to a user who wants to keep the cached features.
        """
        why = "which belongs to the caption as it is stored"
        self._rule_out(lambda field: field.encodes_caption, transform, why, fix)
        self.need("caption", transform)
        self.refuse_tokens(transform)

    def _read_mirrors(self, transform: object) -> None:
        for name, field in self._loaded.items():
            if field.mirror:
                self.flipped_fields[name] = field.mirror
        unmirrored = [field for field in self._loaded.values() if field.spatial and not field.mirror]
        for field in unmirrored:
            known = KNOWN_FIELDS.get(field.name)
            if known and known.mirror:  # A build can store the mirror of this one.
                raise OptionError(
                    f"{transform} needs flipped latents, since a latent cannot be mirrored: "
                    "run the build again with --flip --update, or `shardwriter add` with --vae and --flip"
                )
        if unmirrored:
            name = unmirrored[0].name
            self.refuse([name], transform, f"since its encoder stores no {name}_flip")

    # Refusals

    def refuse(self, names: Sequence[str], transform: object, why: str, fix: str = "") -> None:
        """Raises OptionError if `names` has any field. It says `why` the transform would not match it, and a `fix`."""
        if names:
            leave_out = "pass fields= without it" if self.default_fields else "take it out of fields="
            remedy = f"{fix}, or {leave_out}" if fix else leave_out
            raise OptionError(f"{transform} would not match the cached {names[0]}, {why}: {remedy}")

    def refuse_spatial(self, transform: object, why: str) -> None:
        """Refuses latents, and the other cached fields that are laid out like the stored image."""
        self._rule_out(lambda field: field.spatial, transform, why)
        self._refuse_references(transform)

    def _refuse_references(self, transform: object) -> None:
        why = "which were fitted together with the image as it is stored"
        self._rule_out(lambda field: field.per_reference, transform, why)

    def refuse_other_sizes(self, transform: object) -> None:
        """Refuses the pictures that have another size than the image, and so cannot be moved with it."""
        for name in self.names_where(lambda field: field.own_size):
            raise OptionError(f"{transform} would change the image but not its {name}: put it before SuperResolution")

    def refuse_tokens(self, transform: object) -> None:
        """Refuses a change of the caption once it has been tokenized."""
        if self.tokenized:
            raise OptionError(f"{transform} would change the caption but not its tokens: put it before Tokenize")

    def _rule_out(self, is_unusable: Callable[[Field], bool], transform: object, why: str, fix: str = "") -> None:
        self.refuse(self.names_where(is_unusable), transform, why, fix)
        self._ruled_out.append((transform, is_unusable))

    # For the loader

    @property
    def decodes_pictures(self) -> bool:
        return any(field.is_picture or field.has_reference_pictures for field in self._loaded.values())

    @property
    def with_members(self) -> list[dict[str, Field]]:
        """For each dataset, the fields that are stored in a member of their own."""
        return [{name: field for name, field in fields.items() if field.member} for fields in self._fields_by_dataset]

    def will_fit(self, matching: Collection[str], by_keyword: bool) -> None:
        """Announces that images are fitted as they load, and refuses the spatial fields but the `matching` ones."""
        cause = "size= or buckets=" if by_keyword else "the sizes that a field was added with"
        why = "which was made from images of another size"
        self._rule_out(lambda field: field.spatial and field.name not in matching, cause, why)
        self._refuse_references(cause)

    def spec(self) -> BatchSpec:
        possible = {**KNOWN_FIELDS, **self._present}
        return BatchSpec(dict(self._loaded), possible, frozenset(self._hidden), self.empty_caption)

    def check(self) -> None:
        """Runs after the last transform's `check`."""
        self._ruled_out.clear()  # Nothing asks for a field any more, and these tests could not be pickled.
        self.find_later_keys(self.missing)
        for name in self.missing:
            self._refuse_missing(name)
        for name in (*self._loaded, *self.flipped_fields.values()):
            self._refuse_unlike_meanings(name)

    def find_later_keys(self, names: Collection[str]) -> None:
        # Among these, `fields=` may name keys of the metadata that the first samples lack, and so the manifest.
        if self.has_function:  # Each start would search all shards for the fields that the function adds.
            return
        for name in [name for name in self.missing if name in names and name not in KNOWN_FIELDS]:
            if all(_has_key(dataset, name) for dataset in self._datasets):
                field = Field(name, Kind.JSON, Origin.METADATA, on_request=True)
                self._loaded[name] = self._present[name] = field
                self.missing = [other for other in self.missing if other != name]
                for fields in self._fields_by_dataset:
                    fields.setdefault(name, field)

    def _refuse_missing(self, name: str) -> None:
        known = KNOWN_FIELDS.get(name)
        how_to_get = known.how_to_get if known else ""
        needs_a_build = bool(known and how_to_get and known.origin is Origin.MEMBER)
        if self.has_function and not needs_a_build:
            return  # The first batch will show whether the function adds it.
        lacking = next(dataset for dataset in self._datasets if name not in dataset.manifest.fields)
        hint = f" ({how_to_get})" if how_to_get else did_you_mean(name, list(self._stored))
        raise OptionError(f"{lacking.shards} has no field {name!r}{hint}; it has {', '.join(lacking.manifest.fields)}")

    def _refuse_unlike_meanings(self, name: str) -> None:
        """The datasets of a mix must mean the same by a field: the same classes, or the same encoder."""
        (first, expected), *others = (
            (dataset, _meaning(fields[name], dataset.manifest))
            for fields, dataset in zip(self._fields_by_dataset, self._datasets)
            if has_references(dataset.manifest) or not fields[name].per_reference
        )
        for other, found in others:
            if found != expected:
                differing = ", ".join(key for key in expected | found if expected.get(key) != found.get(key))
                raise OptionError(
                    f"cannot mix the {name} of {first.shards} and of {other.shards}, which differ in {differing}: "
                    "build both the same way, or leave it out of fields="
                )


def _empty_caption_of(datasets: Sequence[StoredDataset]) -> dict[str, np.ndarray]:
    """The datasets of a mix agree on it, except that an older one of SDXL lacks the pipeline's zeros. Those win."""
    values: dict[str, np.ndarray] = {}
    for dataset in datasets:
        for name, value in dataset.table.empty_caption.items():
            if name not in values or not value.any():
                values[name] = value
    return values


def _padded_to_longest(field: Field) -> Field:
    return replace(field, padding=field.padding._replace(length=None)) if field.padding else field


def _has_key(dataset: StoredDataset, key: str) -> bool:
    try:
        type_of_key(dataset, key)
    except OptionError:
        return False
    return True


def _share_reference_fields(datasets: Sequence[StoredDataset], fields_by_dataset: Sequence[dict[str, Field]]) -> None:
    """In a mix, a dataset without references has their fields too, with none for each of its samples."""
    shared = {name: field for fields in fields_by_dataset for name, field in fields.items() if field.per_reference}
    for dataset, fields in zip(datasets, fields_by_dataset):
        if has_references(dataset.manifest):
            continue
        for name, field in shared.items():
            if name not in fields:
                fields[name] = replace(field, column=None, encoder=None)


def _common_fields(fields_by_dataset: Sequence[Mapping[str, Field]]) -> dict[str, Field]:
    """The fields that every dataset has. One is spatial if any dataset says so, and has a mirror if all store it."""
    common = {}
    for name, field in fields_by_dataset[0].items():
        if all(name in fields for fields in fields_by_dataset):
            versions = [fields[name] for fields in fields_by_dataset]
            spatial = any(version.spatial for version in versions)
            mirror = field.mirror if all(version.mirror for version in versions) else None
            common[name] = replace(field, spatial=spatial, mirror=mirror)
    return common


def _meaning(field: Field, manifest: Manifest) -> dict[str, object]:
    """What gives a field's values their meaning, under the names that an error can show."""
    if field.name == "label":
        return {"class names": manifest.class_names}
    meaning: dict[str, object] = {"member": "picture" if field.extension in EXTENSIONS else field.extension}
    if field.per_reference:  # Another dataset's own member may have the same name.
        meaning["member"] = "references"
    if field.encoder is not None:
        meaning |= meaning_of(manifest.encoders[field.encoder])
    if field.column is not None:  # Datasets of any sizes may be mixed, and `will_fit` refuses what would not match.
        meaning.pop("geometry", None)
    return meaning
