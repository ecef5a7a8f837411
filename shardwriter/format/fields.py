"""What kind of thing each field is.

A sample stores members, such as `latent.npy`, and a batch offers fields, such as `latent`. A `Field` says what one
holds, where its values come from, and how it relates to the image and the caption. The loader, the transforms, the
exports and the preview ask a `Field`, so none of them tests names or suffixes.

`KNOWN_FIELDS` is the table of the names that shardwriter itself gives. `stored_fields` describes the fields of one
dataset, including those that the user named. It trusts what is stored over a name: a user's array that is called
`mask` is an array, and not a picture.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

from shardwriter.format.array_storage import Padding, is_bfloat16, padding_of
from shardwriter.format.columns import CAPTIONS, Column, columns_of
from shardwriter.format.columns import array_member as array_member
from shardwriter.format.manifest import Manifest
from shardwriter.format.needs import has_references
from shardwriter.format.references import REFERENCE_LATENTS, REFERENCES, REFERENCES_MEMBER, sees_references
from shardwriter.format.sample import IMAGE_MEMBERS, JSON_CAPTIONS, REGULARISATION


class Kind(Enum):
    """What one sample's value of a field is."""

    PICTURE = auto()  # pixels, which the loader decodes and transforms move with the image
    ARRAY = auto()
    NUMBER = auto()  # a number or a boolean, or a pair of numbers
    TEXT = auto()  # a string, or a list of strings
    JSON = auto()  # any value that JSON can hold
    BYTES = auto()  # a member that is delivered as it is stored


class Origin(Enum):
    """Where the values of a field come from."""

    MEMBER = auto()  # a member of its own
    INDEX = auto()  # the sample's row in the index, so no member is read
    CAPTIONS = auto()  # the members that hold the captions
    JSON_MEMBER = auto()  # a part of the json member that every sample has
    METADATA = auto()  # one key of the user's metadata in the json member, or a value that a column adds to it
    LOADER = auto()  # the loader puts it in every batch
    TRANSFORM = auto()


@dataclass(frozen=True)
class Field:
    """Describes one field of a dataset or of a batch.

    Attributes:
        name: Its name in `fields=` and in a batch.
        kind: What one sample's value is.
        origin: Where the values come from.
        member: The suffix of the member that stores it, such as "latent.npy".
        column: The name of the column that holds it, or that overrides what the shards hold in some rows.
        encoder: The name of the encoder that made it, under which the manifest has that encoder's identity.
        on_request: It is delivered only if `fields=` names it.
        how_to_get: What a user must do to have it, for the error that says it is missing.
        spatial: It is cached, and laid out like the stored image. So it cannot follow a crop or a resize.
        mirror: The field that holds the same for the mirrored image.
        of_mirrored_image: It holds a latent of the mirrored image.
        std: The field that holds its standard deviation.
        encodes_caption: It was computed from the caption, so it no longer fits once the caption changes.
        per_caption: It is stored with a row for each caption, and the dataset has its value for the empty one.
        bfloat16: Its values are bfloat16, whose bits are stored as uint16.
        padding: The axis whose zeros at the end are not stored, and the length to which the loader puts them back.
        embedding: It is a vector in the space that CLIP's images and texts share.
        is_mask: It is a picture with one channel. Other pictures have three.
        signed: It is a picture whose floats run from -1 to 1. Those of other pictures run from 0 to 1.
        own_size: It is a picture of another size than the image, so it cannot be cropped or resized with it.
        follows_crop: It holds coordinates that change when the image is resized, cropped or mirrored.
        per_reference: It has a picture or an array for each of the sample's references.
        sees_references: It encodes a caption together with the references, and has a last row for the empty caption.
    """

    name: str
    kind: Kind
    origin: Origin = Origin.MEMBER
    member: str | None = None
    column: str | None = None
    encoder: str | None = None
    on_request: bool = False
    how_to_get: str = ""
    spatial: bool = False
    mirror: str | None = None
    of_mirrored_image: bool = False
    std: str | None = None
    encodes_caption: bool = False
    per_caption: bool = False
    bfloat16: bool = False
    padding: Padding | None = None
    embedding: bool = False
    is_mask: bool = False
    signed: bool = False
    own_size: bool = False
    follows_crop: bool = False
    per_reference: bool = False
    sees_references: bool = False

    @property
    def extension(self) -> str | None:
        """That of its member, such as "npy"."""
        return self.member and _extension(self.member)

    @property
    def is_picture(self) -> bool:
        return self.kind is Kind.PICTURE

    @property
    def has_reference_pictures(self) -> bool:
        return self.per_reference and self.kind is not Kind.ARRAY

    @property
    def moves_with_image(self) -> bool:
        """Whether it is a picture that is resized and cropped as the image is. The image itself is one."""
        return self.is_picture and not self.own_size


def _latent(name: str, flags: str, mirror: str | None, std: str | None = None, mirrored: bool = False) -> Field:
    return Field(
        name,
        Kind.ARRAY,
        on_request=name not in ("latent", "reference_latents"),
        how_to_get=f"build with {flags}, or `add` it",
        spatial=True,
        mirror=mirror,
        of_mirrored_image=mirrored,
        std=std,
    )


_TABLE = (
    Field("key", Kind.TEXT, Origin.LOADER),
    Field("padding", Kind.NUMBER, Origin.LOADER),
    # Pictures
    Field("image", Kind.PICTURE, signed=True),
    Field("conditioning", Kind.PICTURE),
    Field("mask", Kind.PICTURE, is_mask=True),
    # What describes a sample
    Field("caption", Kind.TEXT, Origin.CAPTIONS),
    Field("captions", Kind.TEXT, Origin.CAPTIONS, on_request=True),
    Field("label", Kind.NUMBER, Origin.INDEX),
    Field("label_name", Kind.TEXT, Origin.INDEX),
    Field("source", Kind.TEXT, Origin.JSON_MEMBER),
    Field("metadata", Kind.JSON, Origin.JSON_MEMBER, on_request=True),
    Field("original_size", Kind.NUMBER, Origin.INDEX),
    Field("crop_top_left", Kind.NUMBER, Origin.INDEX, follows_crop=True),
    Field("target_size", Kind.NUMBER, Origin.INDEX, follows_crop=True),
    # What our encoders cache
    _latent("latent", "--vae", mirror="latent_flip", std="latent_std"),
    _latent("latent_flip", "--vae and --flip", mirror="latent", std="latent_flip_std", mirrored=True),
    _latent("latent_std", "--vae and --latent-std", mirror="latent_flip_std"),
    _latent("latent_flip_std", "--vae, --flip and --latent-std", mirror="latent_std", mirrored=True),
    _latent("reference_latents", "--reference and --vae", mirror="reference_latents_flip"),
    _latent("reference_latents_flip", "--reference, --vae and --flip", mirror="reference_latents", mirrored=True),
    Field("clip_image", Kind.ARRAY, how_to_get="build with --clip, or `add` it", embedding=True),
    Field("clip_text", Kind.ARRAY, how_to_get="build with --clip, or `add` it", embedding=True, encodes_caption=True),
    Field("text_hidden", Kind.ARRAY, how_to_get="build with --text-encoder, or `add` it", encodes_caption=True),
    Field("text_pooled", Kind.ARRAY, encodes_caption=True),
    Field("text_llama", Kind.ARRAY, encodes_caption=True),
    # What our transforms add
    Field("flipped", Kind.NUMBER, Origin.TRANSFORM, how_to_get="RandomFlip adds it"),
    Field("hint", Kind.PICTURE, Origin.TRANSFORM, how_to_get="CannyHint adds it"),
    Field("low_res", Kind.PICTURE, Origin.TRANSFORM, how_to_get="SuperResolution adds it", signed=True, own_size=True),
)
KNOWN_FIELDS: Mapping[str, Field] = {field.name: field for field in _TABLE}
# A loader adds this one where it delivers resolutions. Its name is not reserved, since a user's metadata may have it.
RESOLUTION_FIELD = Field("resolution", Kind.NUMBER, Origin.INDEX)
# Unlike any other key of the metadata, it comes unasked and as a tensor, which is false where a sample lacks it.
REGULARISATION_FIELD = Field(REGULARISATION, Kind.NUMBER, Origin.METADATA)

# The three pairs of numbers that SDXL is conditioned on.
SIZE_FIELDS = ("original_size", "crop_top_left", "target_size")
# The names that a user's own member or metadata key cannot have as a field.
RESERVED_NAMES = ("image", *(field.name for field in _TABLE if field.origin not in (Origin.MEMBER, Origin.TRANSFORM)))

# These members hold the captions, the label and the metadata. They are not fields under their own names.
_DESCRIBING_MEMBERS = ("txt", "cls", "json", JSON_CAPTIONS)
_KIND_OF_EXTENSION = {"npy": Kind.ARRAY, "txt": Kind.TEXT, "text": Kind.TEXT, "caption": Kind.TEXT, "json": Kind.JSON}
_KIND_OF_TYPE = {"number": Kind.NUMBER, "integer": Kind.NUMBER, "boolean": Kind.NUMBER, "string": Kind.TEXT}
_MIRROR_SUFFIX = "_flip"


def field_of(member: str) -> str:
    """The name of the field that a member stores: `depth.npy` is `depth`, and `jpg` is `image`."""
    if member in IMAGE_MEMBERS:
        return "image"
    return member.rpartition(".")[0] or member


def fields_of(members: Sequence[str], labelled: bool, named: bool, metadata: Iterable[str] | None) -> list[str]:
    """The names of a dataset's fields, in the order in which its manifest lists them.

    `named` says whether the labels have names. `metadata` has the metadata keys, or is None if no sample has any.
    """
    names = [field_of(member) for member in members if member not in _DESCRIBING_MEMBERS]
    names += ["caption", "captions"]
    if labelled:
        names.append("label")
    if labelled and named:
        names.append("label_name")
    names += ["source", *SIZE_FIELDS]
    if metadata is not None:
        names += ["metadata", *(key for key in metadata if key not in RESERVED_NAMES)]
    return list(dict.fromkeys(names))


def stored_fields(manifest: Manifest) -> dict[str, Field]:
    """Every field of a dataset by its name, in the manifest's order."""
    members = {field_of(member): member for member in manifest.members if member not in _DESCRIBING_MEMBERS}
    fields = {name: _stored_field(name, members.get(name), manifest) for name in manifest.fields}
    for column in columns_of(manifest).values():
        fields |= _column_fields(column, manifest)
        if column.kind == "values" and column.name != CAPTIONS:
            fields.setdefault("metadata", KNOWN_FIELDS["metadata"])  # It has the added values, if nothing else.
    return {name: _with_stored_partners(field, fields) for name, field in fields.items()}


def _stored_field(name: str, member: str | None, manifest: Manifest) -> Field:
    # Other people's shards may have a member with a reserved name. Only one called "metadata" is delivered.
    if name in RESERVED_NAMES and not (member and name in ("image", "metadata")):
        return KNOWN_FIELDS[name]
    if member is None and name == REGULARISATION and manifest.has_regularisation:
        return REGULARISATION_FIELD
    if member is None:
        kind = Kind.TEXT if manifest.metadata.get(name) == "string" else Kind.NUMBER
        return Field(name, kind, Origin.METADATA, on_request=True)
    return _with_encoder(_member_field(name, member, manifest), manifest)


def _column_fields(column: Column, manifest: Manifest) -> dict[str, Field]:
    """The fields that a column adds or overrides."""
    if column.name == CAPTIONS:
        return {name: replace(KNOWN_FIELDS[name], column=column.name) for name in ("caption", "captions")}
    fields = {}
    for name, stored_type in column.fields.items():
        if column.kind == "arrays":
            field = _with_encoder(_member_field(name, array_member(name), manifest), manifest)
        else:
            field = Field(name, _KIND_OF_TYPE.get(stored_type, Kind.JSON), Origin.METADATA, on_request=True)
        fields[name] = replace(field, column=column.name)
    return fields


def _member_field(name: str, member: str, manifest: Manifest) -> Field:
    kind = _KIND_OF_EXTENSION.get(_extension(member), Kind.BYTES)
    known = KNOWN_FIELDS.get(name)
    if member == REFERENCES_MEMBER and has_references(manifest):
        return Field(name, kind, member=member, per_reference=True)
    if known and manifest.encoders.get(name, {}).get("reads") == REFERENCES:
        return replace(known, member=member, per_reference=True)
    if known is None or name in REFERENCE_LATENTS:  # A user's own field may have such a name.
        return Field(name, kind, member=member)
    if not known.is_picture:
        return replace(known, kind=kind, origin=Origin.MEMBER, member=member)
    if known.origin is Origin.MEMBER and kind is Kind.BYTES:
        return replace(known, member=member)
    # It has only the name of a picture. It is probably laid out like the image, and we cannot move it.
    return Field(name, kind, member=member, spatial=True)


def _with_encoder(field: Field, manifest: Manifest) -> Field:
    """Adds what the field's encoder declared about it, if an encoder made it."""
    for encoder, identity in manifest.encoders.items():
        if field.name not in identity["fields"]:
            continue
        per_caption = identity["reads"] == "captions"
        # A user's encoder may have the key "spatial" in its identity for a purpose of its own.
        declared = identity.get("spatial")
        declared_spatial = isinstance(declared, list) and field.name in declared
        return replace(
            field,
            encoder=encoder,
            spatial=field.spatial or declared_spatial,
            per_caption=per_caption,
            sees_references=sees_references(identity),
            bfloat16=is_bfloat16(identity, field.name),
            padding=padding_of(identity, field.name),
            encodes_caption=field.encodes_caption or per_caption,
        )
    return field


def _with_stored_partners(field: Field, fields: Mapping[str, Field]) -> Field:
    """Leaves `mirror` and `std` set only where the dataset has those fields."""
    std = field.std if field.std in fields else None
    mirror = _mirror_of(field, fields)
    # A value that differs for the mirrored image must depend on where things are in the image.
    spatial = field.spatial or (mirror is not None and not field.per_caption)
    return replace(field, mirror=mirror, std=std, spatial=spatial)


def _mirror_of(field: Field, fields: Mapping[str, Field]) -> str | None:
    """NAME and NAME_flip are each other's mirror, if they are stored as files of one type."""
    if field.mirror:
        name = field.mirror
    elif field.name.endswith(_MIRROR_SUFFIX):
        name = field.name.removesuffix(_MIRROR_SUFFIX)
    else:
        name = field.name + _MIRROR_SUFFIX
    other = fields.get(name)
    if other is None or other.member is None or field.member is None:
        return None
    if field.is_picture or other.is_picture:  # Pixels are mirrored as they are.
        return None
    same_type = field.member.removeprefix(field.name) == other.member.removeprefix(other.name)
    return name if same_type else None


def _extension(member: str) -> str:
    return member.rpartition(".")[2]
