"""The geometry that a loader takes over from its fields.

Indexed shards keep their images at any size, so `add --vae` fits them with `--size` or `--buckets` before it encodes
them, and records that geometry with the column. A loader that reads such a field acts as if it had been given the same
`size=` or `buckets=`. Its batches, its images and its size fields then match the field. With `add --resolutions` the
geometry has one for each resolution, and each occurrence of a sample is fitted to its own.
"""

from collections.abc import Iterable, Sequence

from shardwriter.errors import OptionError
from shardwriter.format.dataset import StoredDataset
from shardwriter.format.fields import Field, stored_fields
from shardwriter.imaging.geometry import Geometry, Placement
from shardwriter.loaders.plan.selection import geometry_of


def geometry_of_fields(datasets: Sequence[StoredDataset], fields: Sequence[str] | None) -> Geometry | None:
    """That of the first of these fields which has one. None stands for the default fields."""
    fields_by_dataset = [stored_fields(dataset.manifest) for dataset in datasets]
    for dataset, stored in zip(datasets, fields_by_dataset):
        for name, field in stored.items():
            wanted = not field.on_request if fields is None else name in fields
            in_all = all(name in others for others in fields_by_dataset)
            if wanted and in_all and (geometry := _recorded(dataset, field)):
                return geometry
    return None


def fields_made_with(datasets: Sequence[StoredDataset], geometry: Geometry) -> set[str]:
    """The fields that show the images as this geometry fits them, in every dataset."""
    fields_by_dataset = [stored_fields(dataset.manifest) for dataset in datasets]
    matching = set()
    for name in set.intersection(*map(set, fields_by_dataset)):
        recorded = [_recorded(dataset, stored[name]) for dataset, stored in zip(datasets, fields_by_dataset)]
        if any(recorded) and all(
            its_geometry == geometry if its_geometry else _leaves_as_stored(geometry, dataset)
            for its_geometry, dataset in zip(recorded, datasets)
        ):
            matching.add(name)
    return matching


def refuse_without_geometry(datasets: Sequence[StoredDataset], loaded: Iterable[str]) -> None:
    """For a loader that fits no image. A transform may have asked for a field that `fields=` does not name."""
    for dataset in datasets:
        stored = stored_fields(dataset.manifest)
        for name in loaded:
            if name in stored and _recorded(dataset, stored[name]):
                raise OptionError(
                    f"a transform needs the {name} of {dataset.shards}, which was added with --size, --buckets or "
                    "--resolutions: name it in fields=, so that the images are fitted in the same way"
                )


def _recorded(dataset: StoredDataset, field: Field) -> Geometry | None:
    if field.column is None or not field.spatial:
        return None
    keywords = dataset.columns[field.column].made_from.get("geometry")
    if not keywords:
        return None
    if "size" in keywords:
        width, height = keywords["size"]
        return geometry_of(size=(width, height))
    if "resolutions" in keywords:
        each = {
            at: geometry_of(buckets=(at, at), bucket_step=keywords["bucket_step"]) for at in keywords["resolutions"]
        }
        return Geometry.of_resolutions({at: geometry for at, geometry in each.items() if geometry})
    width, height = keywords["buckets"]
    return geometry_of(buckets=(width, height), bucket_step=keywords["bucket_step"])


def _leaves_as_stored(geometry: Geometry, dataset: StoredDataset) -> bool:
    """Whether a dataset of a mix was built with the sizes that this geometry gives."""
    if "any" in dataset.manifest.buckets or len(geometry.resolutions) > 1:
        return False
    sizes = dataset.table.sizes()
    return all(geometry.place(size) == Placement.whole(size) for size in sizes)
