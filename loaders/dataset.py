"""The Dataset, which gives random access to samples.

It has no plan of its own. The samples are numbered shard after shard, and each look-up becomes a small chunk that goes
through the same `Pipeline` as a Loader's chunks do.
"""

import logging
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, SupportsIndex

import numpy as np
import torch

from shardwriter import values
from shardwriter.loaders.config import AnyTransform, Data, DataConfig, explains_unknown_keywords
from shardwriter.loaders.decode.padding import pad_alike
from shardwriter.loaders.io.on_damage import make_batch
from shardwriter.loaders.io.reader import ReadSession
from shardwriter.loaders.pipeline import Pipeline
from shardwriter.loaders.plan.arithmetic import parts_holding, running_totals
from shardwriter.loaders.plan.epoch_plan import Chunk
from shardwriter.loaders.runtime.agreement import Agreement
from shardwriter.loaders.versions import as_given, open_versions
from shardwriter.storage import Location

_log = logging.getLogger(__name__)


class Dataset(torch.utils.data.Dataset[dict[str, Any]]):
    """Gives single samples by position or by key. It is map-style, and works in any torch `DataLoader`.

    A sample is a dict of its fields. torch's default collation cannot batch `captions`, `metadata` whose keys differ,
    or a field that some samples lack, so give the `DataLoader` a `collate_fn` for those.

    Samples have `padding` only on a version after which some were removed. It is true for those that stand in for them.

    Args:
        data: The path or URL of a dataset. A list of them is read as one dataset. A dict such as
            `{"a/": 0.7, "b/": 0.3}` gives each its share of the samples. An epoch is then the shortest that has every
            sample at least once, so the samples of a dataset that is small for its share are repeated.
        version: The version of the dataset to read, or for a list or a dict of datasets a list with one for each.
            The default is the newest when this object is made. Ranks of a process group agree on which that is.
        fields: The fields to deliver, such as `["image", "caption"]`. Only these are read. The default is everything
            but `latent_flip`, the standard deviations, `captions` and metadata.
        transforms: What is done to the samples, in order. Each is a `Transform`, a torchvision transform, or a
            function that takes a sample's dict and returns it.
        seed: The seed of all random draws. Order and augmentation depend on the dataset, the settings, the seed and
            the epoch alone, and not on workers, timing or where the data is stored.
        where: A filter that samples must pass, such as `"short_side >= 512 and aspect < 2"`. It is parsed and never
            run. At the start, a filter reads the values that it tests for every sample.
        keys: The keys of the only samples to deliver. An unknown key is an error, and a removed one is left out.
        split: The side of a train and validation split to deliver. A hash of the key decides, so a sample keeps its
            side as the dataset grows.
        val_share: The share of the samples that `split` holds out for validation. The default is 0.05.
        resolutions: Those of a dataset's resolutions to deliver, such as `[512]`. The default is all of them, and a
            sample then comes once at each that it has. A dataset of a mix that has none is delivered as it is.
        size: The size that images are fitted to as they load: `256`, `"768x512"` or `(width, height)`.
        fit: How an image of another shape is fitted to `size`. The default is `"crop"`.
        buckets: Sorts images, as they load, into aspect-ratio buckets of about this area. `512` means the area of
            512×512 pixels. It cannot be combined with `size`.
        bucket_step: The number of pixels that the sides of those buckets are a multiple of. The default is 64.
        text_padding: How far text features are padded with zeros, if they are stored without their padding:
            `"max_length"` to the pipeline's length, or `"longest"` to the longest caption of the batch.
        index: The folder in which `shardwriter index` put the index of read-only shards. It goes with one dataset.
        storage_options: Options for the fsspec back end of a URL, such as `{"profile": "work"}`.
        cache_dir: A local folder that keeps what was downloaded. Any number of ranks and jobs can share it.
        cache_size: The most that `cache_dir` may hold, in bytes or as text such as `"20GB"`. When it is full, other
            datasets are evicted, and after that it keeps what it has.
        read_through: The widest gap between two wanted parts of a remote shard that is downloaded to save a request,
            in bytes or as text such as `"48KiB"`. By default it is 48 KiB, and grows up to 1 MiB while training waits
            for data and that proves faster. Set it for a store that charges for every byte.
        retry_seconds: For how long a read is tried again during an outage of the store. The first reads of a
            dataset's manifest and shard table give up sooner, so that a wrong address fails quickly.

    Raises:
        OptionError: A keyword is unknown or has a bad value, or the keywords do not fit the dataset.
        DatasetError: The location does not hold a finished dataset.
        StorageError: The dataset cannot be read.
    """

    @explains_unknown_keywords
    def __init__(
        self,
        data: Data,
        *,
        version: int | Sequence[int | None] | None = None,
        fields: Sequence[str] | None = None,
        transforms: Sequence[AnyTransform] | AnyTransform = (),
        seed: int = 0,
        where: str | None = None,
        keys: Iterable[str] | None = None,
        split: Literal["train", "val"] | None = None,
        val_share: float | None = None,
        resolutions: int | Sequence[int] | None = None,
        size: int | str | Sequence[int] | None = None,
        fit: Literal["crop", "pad", "stretch"] | None = None,
        buckets: int | str | tuple[int, int] | None = None,
        bucket_step: int | None = None,
        text_padding: Literal["max_length", "longest"] = "max_length",
        index: Location | None = None,
        storage_options: Mapping[str, object] | None = None,
        cache_dir: Location | None = None,
        cache_size: int | str = "50GB",
        read_through: int | str | None = None,
        retry_seconds: float = 600,
    ) -> None:
        config = DataConfig.from_arguments(data, locals())
        opened = open_versions(config, Agreement(config, "Dataset").version_to_open)
        self._pipeline = Pipeline(config, opened, random_access=True)
        if self._pipeline.has_removed:
            _log.warning(
                "samples were removed after version %s. Others take their positions, and have padding=True",
                self.version,
            )
        self._shard_starts = running_totals(self._pipeline.mix.counts.sum(axis=1, dtype=np.int64))
        # The epoch lies in shared memory, so that a DataLoader's persistent workers see it change.
        self._shared_epoch = torch.zeros((), dtype=torch.int64).share_memory_()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._shared_epoch.share_memory_()  # A plain pickle or a deep copy has made it private.

    @property
    def version(self) -> int | list[int]:
        """The version of the dataset that it reads, or for a list or a dict of datasets a list with each one's."""
        return as_given(self._pipeline.config, self._pipeline.versions)

    @property
    def class_names(self) -> list[str]:
        """The name of each class, in the order of the numbers in the field `label`."""
        return self._pipeline.class_names

    def set_epoch(self, epoch: int) -> None:
        """Has random transforms draw anew. It reaches a `DataLoader`'s persistent workers too.

        Args:
            epoch: The number of the epoch, from 0. The same epoch gives the same draws.
        """
        self._shared_epoch.fill_(values.checked("epoch", epoch, values.whole(0)))

    def __len__(self) -> int:
        """The number of samples, in which a repeated sample counts each time."""
        return int(self._shard_starts[-1])

    def __getitem__(self, which: SupportsIndex | str) -> dict[str, Any]:
        """Reads one sample.

        Args:
            which: Its position, which may be negative, or its key. Where several datasets have the key, the first
                one's sample is given.

        Raises:
            IndexError: The position is out of range.
            KeyError: No sample has the key.
        """
        return self.__getitems__([which])[0]

    def __getitems__(self, several: Sequence[SupportsIndex | str]) -> list[dict[str, Any]]:
        """Reads several samples, whose requests can then overlap. A `DataLoader` calls this for each batch."""
        if not len(several):
            return []
        epoch = int(self._shared_epoch)  # It is read once, since another process may set it at any moment.
        with self._pipeline.reader.session(epoch) as session:
            chunk = self._chunk(np.array([self._number(which, session) for which in several], np.int64))
            opened = session.open(chunk)
            batches = [make_batch(opened, step, self._pipeline.assembler) for step in range(len(chunk.sizes))]
        samples = []
        for batch in batches:
            if not self._pipeline.has_removed:
                batch.pop("padding", None)
            samples += [dict(zip(batch, sample)) for sample in zip(*batch.values())]
        if len(batches) > 1:
            pad_alike(samples, self._pipeline.schema)
        return samples

    def _chunk(self, numbers: np.ndarray) -> Chunk:
        """A step for each of these samples, or one step for all if they must have one size, which costs less."""
        mix = self._pipeline.mix
        one_size = len(mix.buckets) == 1 and not mix.any_size and not self._pipeline.assembler.transforms
        sizes = np.array([len(numbers)] if one_size else [1] * len(numbers))
        shards = parts_holding(self._shard_starts, numbers)
        positions = numbers - self._shard_starts[shards]
        # Only prefetching and substituting look at a step's bucket, and a Dataset does neither.
        return Chunk(shards, positions, sizes, buckets=np.zeros_like(sizes), padding=np.zeros(len(sizes), bool))

    def _number(self, which: SupportsIndex | str, session: ReadSession) -> int:
        if isinstance(which, str):
            return self._number_of_key(which, session)
        number = operator.index(which)
        if not -len(self) <= number < len(self):
            raise IndexError(f"there is no sample {number} among {len(self):,}")
        return number % len(self)

    def _number_of_key(self, key: str, session: ReadSession) -> int:
        found = session.find(key)
        if found is None:
            raise KeyError(f"no sample has the key {key!r}")
        shard, position = found
        return int(self._shard_starts[shard]) + position
