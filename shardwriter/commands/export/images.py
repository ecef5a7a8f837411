"""Plain files in one folder, which `build` and most trainers read.

    000000_NAME.jpg     the image, as it is stored
    000000_NAME.txt     its captions, one on each line
    000000_NAME.json    its label and metadata, if it has any
    references/000000_NAME_0.jpg and so on, if it has references

The JSON has the keys of our own json member. A build then takes the metadata as it is, and does not guess from names
such as "prompt" or "class".
"""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from shardwriter.commands.export.layout import CROP_FIELDS, Converted, numbered_name, was_fitted
from shardwriter.errors import OptionError
from shardwriter.format.captions import split_captions
from shardwriter.format.columns import CAPTIONS
from shardwriter.format.dataset import StoredDataset
from shardwriter.format.foreign import kept_metadata
from shardwriter.format.metadata_keys import check_names
from shardwriter.format.references import REFERENCES
from shardwriter.format.sample import NO_LABEL
from shardwriter.format.stored_samples import StoredSample
from shardwriter.format.value_names import BUILT_IN, metadata_key
from shardwriter.imaging import codec, formats
from shardwriter.imaging.picture import Picture

_OWN_NAMES = ("image", "key", "source", "caption", "captions", "label", "metadata")
_DEFAULT_NAMES = ("captions", "label", "metadata")


class Images:
    fields: Sequence[str] = ("image", REFERENCES)
    takes_resolutions = False

    def __init__(self, dataset: StoredDataset, names: Sequence[str] | None) -> None:
        """`names` says what is written beside each image."""
        self._names = set(names or _DEFAULT_NAMES)
        others = sorted(self._names.difference(_OWN_NAMES))
        for name in others:
            if name in BUILT_IN:
                raise OptionError(f"--to images has no place for {name}; it takes {', '.join(_OWN_NAMES)} and metadata")
        check_names(dataset, others)
        self._metadata_keys = {metadata_key(name) for name in others}
        self._foreign = dataset.manifest.foreign
        self._class_ids = dataset.manifest.class_ids
        self._has_captions_in_json = False
        self._has_references = False

    def convert(self, number: int, sample: StoredSample) -> Converted:
        stem = numbered_name(number, sample)
        image = self._image_file(sample)
        files = {f"{stem}.{formats.member_suffix(image)}": image}
        for at, reference in enumerate(sample.references):
            files[f"{REFERENCES}/{stem}_{at}.{formats.member_suffix(reference)}"] = reference
            self._has_references = True

        captions = self._captions(sample)
        text = "\n".join(captions)
        fits_text = _reads_back(text, captions)
        if captions and fits_text:
            files[f"{stem}.txt"] = text.encode()
        self._has_captions_in_json |= not fits_text

        metadata = self._metadata(sample)
        label = sample.facts.label if "label" in self._names else NO_LABEL
        if metadata or label != NO_LABEL or not fits_text or self._names & {"key", "source"}:
            record: dict[str, Any] = {"key": sample.key, "source": sample.source, "captions": captions}
            record |= self._label(label) | {"metadata": metadata, "more_metadata": ""}
            files[f"{stem}.json"] = json.dumps(record, ensure_ascii=False).encode(errors="backslashreplace")

        is_lost = {
            "caption": captions != sample.captions,
            "label": label != sample.facts.label,
            "metadata": metadata != sample.metadata,
            "key and source, which --fields key would keep": f"{stem}.json" not in files,
            "repeats": sample.facts.repeats > 1,
            CROP_FIELDS: was_fitted(sample.facts),
        }
        return Converted(files, [what for what, lost in is_lost.items() if lost])

    def last_files(self) -> Iterator[tuple[str, Iterable[bytes]]]:
        return iter(())

    def left_out(self) -> Counter[str]:
        return Counter()

    def advice(self) -> list[str]:
        advice = []
        if self._has_captions_in_json:
            advice.append(
                "Some captions have line breaks that a .txt file cannot keep, so they are in the .json file alone."
            )
        if self._has_references:
            advice.append(f"The references are in {REFERENCES}/: pass that folder to --reference when you build again.")
        return advice

    def _image_file(self, sample: StoredSample) -> bytes:
        if sample.image and not self._foreign:
            return sample.image
        # Someone else's file may still need turning upright, or say where the photo was taken.
        suffix = formats.member_suffix(sample.image or b"")
        if sample.image and suffix and (untouched := Picture(sample.image).untouched(suffix)):
            return untouched
        return codec.encode(sample.pixels(), "png", 100)

    def _captions(self, sample: StoredSample) -> list[str]:
        if "captions" in self._names:
            return sample.captions
        return sample.captions[:1] if "caption" in self._names else []

    def _metadata(self, sample: StoredSample) -> dict[str, Any]:
        metadata = sample.metadata
        named = {key: value for key, value in metadata.items() if key in self._metadata_keys}
        if "metadata" not in self._names:
            return named
        if not self._foreign:
            return metadata
        # As in a build, other people's JSON loses what may say where the photo was taken.
        added = {key: value for key, value in sample.added_values.items() if key != CAPTIONS}
        return kept_metadata(metadata) | added | named

    def _label(self, label: int) -> dict[str, Any]:
        if label == NO_LABEL:
            return {}
        return {"label": self._class_ids[label] if label < len(self._class_ids) else label}


def _reads_back(text: str, captions: list[str]) -> bool:
    """Whether a build would make these captions of a file with this text."""
    return split_captions(text, "auto") == captions and "\0" not in text and not text.startswith("\ufeff")
