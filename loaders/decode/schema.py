"""What a batch is made from and what it ends up holding, settled before anything is read."""

from collections.abc import Mapping, Sequence
from typing import Any

from shardwriter.errors import OptionError, did_you_mean
from shardwriter.format.dataset import StoredDataset
from shardwriter.format.fields import field_of
from shardwriter.format.manifest import meaning_of
from shardwriter.format.sample import COMPANIONS
from shardwriter.imaging.formats import EXTENSIONS
from shardwriter.loaders.decode.batch import PICTURE_FIELDS

_ONLY_ON_REQUEST = ("latent_flip", "latent_std", "latent_flip_std", "captions", "metadata")
_LATENTS = ("latent", "latent_flip", "latent_std", "latent_flip_std")


class Schema:
    """Transforms adjust it in turn, and refuse here what would train on mismatched data."""

    def __init__(self, datasets: Sequence[StoredDataset], fields: Sequence[str] | None, any_size: bool) -> None:
        self._datasets = datasets
        manifests = [dataset.manifest for dataset in datasets]
        self.stored = [name for name in manifests[0].fields if all(name in other.fields for other in manifests)]
        self.members = [{field_of(member): member for member in manifest.members} for manifest in manifests]
        self.empty_caption = datasets[0].table.empty_caption
        identities = [identity for manifest in manifests for identity in manifest.encoders.values()]
        self._spatial = {*_LATENTS, *(name for identity in identities for name in _declared_spatial(identity))}
        self.any_size = any_size  # whether the images of a batch may still differ in size
        self.floats = False  # whether the pixels are no longer uint8
        self.picks_caption = False  # whether a caption other than the first may be delivered
        self.flipped_fields: dict[str, str] = {}  # what a flipped sample reads in place of a field
        self.tokenized = False
        self.open_ended = False  # whether a user's function may have added fields
        if isinstance(fields, str):
            raise OptionError(f"fields= takes a list, such as [{fields!r}]")
        self.everything = fields is None
        if fields is None:
            metadata = manifests[0].metadata.keys() - self.members[0].keys()
            basic = ("caption", "label", "label_name", "source", "original_size")
            fields = [n for n in self.stored if n not in _ONLY_ON_REQUEST and (n in basic or n not in metadata)]
        self.asked = [name for name in dict.fromkeys(fields) if name not in ("key", "padding")]
        self.loaded = [name for name in self.asked if name in self.stored]
        self.helpers: list[str] = []  # loaded for a transform, and left out of the batch
        self.present = list(self.loaded)  # what the next transform finds
        # A user's array or metadata may go by the name of a picture, and is none for that.
        namesakes = {name for name in self.loaded if name in PICTURE_FIELDS and not self._is_decoded(name)}
        self.picture_names = frozenset(PICTURE_FIELDS) - namesakes
        self._spatial |= namesakes & self.members[0].keys()

    def _is_decoded(self, name: str) -> bool:
        member = self.members[0].get(name)
        return name in ("image", *COMPANIONS) and member is not None and not member.endswith((".npy", ".json", ".txt"))

    @property
    def pictures(self) -> list[str]:
        return [name for name in self.present if name in self.picture_names and name != "low_res"]

    @property
    def text_features(self) -> list[str]:
        return [
            name for name in self.present if name in (*self.empty_caption, "clip_text", "text_hidden", "text_pooled")
        ]

    @property
    def latents(self) -> list[str]:
        """The latents, and any other cached field that is laid out like the image: its encoder says so, or it is
        stored for the mirrored image too."""
        return [
            name
            for name in self.present
            if name in self._spatial or (any(self._mirrors(name)) and name not in self.empty_caption)
        ]

    def mirror_of(self, name: str) -> str | None:
        """The field that holds the same for the mirrored image, if every dataset stores it."""
        mirrors = self._mirrors(name)
        return mirrors[0] if all(mirrors) else None

    def _mirrors(self, name: str) -> list[str | None]:
        """For each dataset. NAME and NAME_flip are each other's, if they are files of one kind."""
        if name.removesuffix("_flip") in self.picture_names:
            return [None]  # pixels are mirrored as they are
        if name == "latent_std":
            other = "latent_flip_std"
        else:
            other = name.removesuffix("_flip") if name.endswith("_flip") else f"{name}_flip"
        return [
            other if name in members and members.get(other) == other + members[name].removeprefix(name) else None
            for members in self.members
        ]

    def need(self, name: str, user: object, fix: str = "") -> None:
        """Load a field for a transform, whether or not the batch is to hold it."""
        if name in self.present:
            return
        if name not in self.stored or name in self.loaded:
            raise OptionError(f"{user} needs the field {name!r}, which is not there" + (f": {fix}" if fix else ""))
        for names in (self.loaded, self.helpers, self.present):
            names.append(name)

    def add(self, name: str) -> None:
        if name in self.present:
            advice = ": pass fields= without the stored one" if name in self.loaded else ""
            raise OptionError(f"two fields would have the name {name!r}{advice}")
        self.present.append(name)
        self.asked = [asked for asked in self.asked if asked != name]

    def hide(self, *names: str) -> None:
        self.helpers += [name for name in names if name in self.present]

    def refuse(self, names: Sequence[str], user: object, why: str) -> None:
        if names:
            fix = "pass fields= without it" if self.everything else "take it out of fields="
            raise OptionError(f"{user} would not match the cached {names[0]}, {why}: {fix}")

    def check(self) -> None:
        for name in self.asked:
            if name not in self.stored and (name in _HOW_TO_GET or not self.open_ended):
                lacking = next(dataset for dataset in self._datasets if name not in dataset.manifest.fields)
                hint = _HOW_TO_GET.get(name) or did_you_mean(name, self.stored)
                if name == "flipped":  # which a user's function may add as well
                    hint = " (RandomFlip adds it)"
                raise OptionError(
                    f"{lacking.shards} has no field {name!r}{hint}; it has {', '.join(lacking.manifest.fields)}"
                )
        first = self._datasets[0]
        for other in self._datasets[1:]:
            for name in (*self.loaded, *self.flipped_fields.values()):
                if (made := _maker(first, name)) != (also := _maker(other, name)):
                    differing = ", ".join(key for key in {**made, **also} if made.get(key) != also.get(key))
                    raise OptionError(
                        f"cannot mix the {name} of {first.shards} and of {other.shards}, which differ in {differing}: "
                        "build both the same way, or leave it out of fields="
                    )


_HOW_TO_GET = {
    "latent": " (build with --vae)",
    "latent_flip": " (build with --vae and --flip)",
    "clip_image": " (build with --clip)",
    "clip_text": " (build with --clip)",
    "text_hidden": " (build with --text-encoder)",
    "hint": " (CannyHint adds it)",
}


def _declared_spatial(identity: Mapping[str, Any]) -> list[str]:
    declared = identity.get("spatial")
    return [name for name in identity["fields"] if isinstance(declared, list) and name in declared]


def _maker(dataset: StoredDataset, field: str) -> dict[str, object]:
    """What gives a field's values their meaning."""
    if field == "label":
        return {"class names": dataset.manifest.class_names}
    if field in ("image", "caption"):
        return {}
    kinds = {member.rpartition(".")[2] for member in dataset.manifest.members if field_of(member) == field}
    stored: dict[str, object] = {"member": {"picture" if kind in EXTENSIONS else kind for kind in kinds}}
    return stored | next((meaning_of(one) for one in dataset.manifest.encoders.values() if field in one["fields"]), {})
