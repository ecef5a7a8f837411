"""The Loader, which takes the place of torch's DataLoader.

For each pass it asks the `PassTracker` where to begin, has `Batching` plan from there, and has the `Prefetcher` run
this rank's chunks of it through the `Pipeline`. It tells the tracker of every batch as it hands it over.

A pipeline reads one version of each dataset. The loader has a second one only while it finishes the epoch of a state
that was saved on another version, which `runtime/resume.py` decides.
"""

import logging
import warnings
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import Any, Literal, NoReturn

import torch

from shardwriter import values
from shardwriter.errors import OptionError
from shardwriter.loaders.config import AnyTransform, Data, DataConfig, explains_unknown_keywords
from shardwriter.loaders.decode.damage import DamagedSample
from shardwriter.loaders.pipeline import Pipeline
from shardwriter.loaders.plan.batching import Batching, parse_batch_size
from shardwriter.loaders.plan.passes import PassTracker
from shardwriter.loaders.plan.state import Cursor, State
from shardwriter.loaders.runtime.agreement import Agreement
from shardwriter.loaders.runtime.device import checked_device, on_device, resolved_device
from shardwriter.loaders.runtime.prefetch import Prefetcher
from shardwriter.loaders.runtime.ranks import find_rank, warn_if_tasks_are_ignored
from shardwriter.loaders.runtime.resume import Prefetchers, pipeline_for
from shardwriter.loaders.versions import as_given, open_versions
from shardwriter.messages import counted
from shardwriter.storage import Location

_log = logging.getLogger(__name__)


class Loader:
    """Delivers a dataset in batches, in place of torch's `DataLoader`.

    A batch is a dict with a tensor or a list for each field, and its samples are all of one bucket. An epoch delivers
    every sample exactly once across all ranks, and every rank takes `len(loader)` steps. Handing over the last batch
    completes the epoch, and the next pass over the loader is the next epoch.

    Do not wrap it in a `DataLoader`. It needs no `accelerator.prepare`, which returns it as it is.

    Args:
        data: The path or URL of a dataset. A list of them is read as one dataset. A dict such as
            `{"a/": 0.7, "b/": 0.3}` gives each its share of the samples. An epoch is then the shortest that has every
            sample at least once, so the samples of a dataset that is small for its share are repeated.
        batch_size: The number of samples in a batch, or a dict such as `{512: 8, 1024: 2}` with a number for each
            resolution. Each bucket's last batch may be short, and a few batches may be split so that all ranks take
            the same number of steps.
        shuffle: Whether each epoch has a new random order. Otherwise samples come in the order they are stored in.
        drop_last: Whether to deliver full batches only. Under `shuffle`, what is left out changes with the epoch.
        rank: The number of this process among those that share the epoch, from 0. By default it comes from
            `torch.distributed`, or from the variables of torchrun, accelerate, Open MPI, MPICH or srun.
        world_size: The number of processes that share the epoch. By default it is found as `rank` is.
            `world_size=1` gives this process the whole dataset.
        accumulate: The number of steps that gradients are accumulated over. `len(loader)` is a multiple of it.
        align_ranks: Whether all ranks get the same bucket in a step, as far as the counts allow, so that none waits
            for another's larger images. It gives the epoch another order.
        device: The device to deliver tensors on. `"cuda"` is the GPU that is current when a pass begins. For CUDA,
            tensors are pinned and copied a batch ahead.
        workers: The number of threads that decode. By default it follows this rank's share of the cores, up to 16,
            and is 1 where there are no images to decode.
        processes: The number of worker processes that decode and transform, for transforms that hold the GIL. They
            start anew on each pass. With 0, threads do the work.
        start_method: How those processes are started. The default is that of `multiprocessing`.
        on_damage: What happens to a sample that is damaged or cannot be decoded. `"raise"` raises a `DamagedError`
            that names the shard and the sample. `"substitute"` warns, puts another sample of the same bucket in its
            place, and marks that one in `batch["padding"]`.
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

    Attributes:
        batch_size: The number of samples in a full batch, or a dict with that of each resolution.
        accumulate: The number that `len(loader)` is a multiple of.
        substituted: The keys of the damaged samples that `on_damage="substitute"` has replaced so far.

    Raises:
        OptionError: A keyword is unknown or has a bad value, or the keywords do not fit the dataset.
        DatasetError: The location does not hold a finished dataset.
        StorageError: The dataset cannot be read.
    """

    batch_sampler = None  # Lightning reads this from any validation loader that has a `sampler`.

    @explains_unknown_keywords
    def __init__(
        self,
        data: Data,
        batch_size: int | Mapping[int, int] = 1,
        *,
        shuffle: bool = True,
        drop_last: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        accumulate: int = 1,
        align_ranks: bool = False,
        device: str | int | torch.device | None = None,
        workers: int | None = None,
        processes: int = 0,
        start_method: Literal["fork", "spawn", "forkserver"] | None = None,
        on_damage: Literal["raise", "substitute"] = "raise",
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
        self.batch_size: int | dict[int, int] = values.checked("batch_size", batch_size, parse_batch_size)
        self.accumulate: int = values.checked("accumulate", accumulate, values.whole(1))
        self.substituted: list[str] = []
        self._batching = Batching(self.batch_size, bool(shuffle), bool(drop_last), bool(align_ranks))
        self._given_rank = rank
        self._given_world_size = world_size
        self._on_damage = values.checked("on_damage", on_damage, values.one_of("raise", "substitute"))
        self._device = None if device is None else checked_device(device)
        if workers is not None:  # To torch's DataLoader, 0 means no processes. Here one thread is the least.
            workers = max(1, values.checked("workers", workers, values.whole(0)))
        processes = values.checked("processes", processes, values.whole(0))
        if start_method:
            values.checked("start_method", start_method, values.one_of("fork", "spawn", "forkserver"))
        prefetcher_for = partial(Prefetcher, workers=workers, processes=processes, start_method=start_method)

        # A loader with the whole dataset to itself shares no epoch with other ranks. But the processes of a
        # tensor-parallel job, which name their rank, must read the same batches even if they are all rank 0 of 1.
        alone = world_size == 1 and rank is None
        self._agreement = None if alone else Agreement(config, ["Loader", self._batching.settings(), world_size])
        agree = self._agreement.version_to_open if self._agreement else None
        self._pipeline = Pipeline(config, open_versions(config, agree), aligned=self._batching.align_ranks)
        self._batching.check_resolutions(self._pipeline.offered_resolutions)
        self._prefetchers = Prefetchers(prefetcher_for, self._pipeline)
        self._passes = PassTracker(self._batching.shuffle)
        self._check_images_can_share_a_batch(self._pipeline)
        self._checked_steps()
        if drop_last:
            self._warn_of_small_buckets()

    @property
    def rank(self) -> int:
        """This process's rank. It is looked up on each use, so a process group may start after the loader is made."""
        return find_rank(self._given_rank, self._given_world_size).rank

    @property
    def world_size(self) -> int:
        """The number of ranks that share an epoch. It is looked up on each use, as `rank` is."""
        return find_rank(self._given_rank, self._given_world_size).world_size

    @property
    def epoch(self) -> int:
        """The epoch that is under way, or that the next pass delivers."""
        return self._passes.epoch(self.world_size)

    @property
    def samples(self) -> int:
        """The number of samples in an epoch on all ranks together, before `drop_last` leaves any out."""
        return self._pipeline.mix.samples

    @property
    def version(self) -> int | list[int]:
        """The version of the dataset that it reads, or for a list or a dict of datasets a list with each one's."""
        return as_given(self._pipeline.config, self._pipeline.versions)

    @property
    def class_names(self) -> list[str]:
        """The name of each class, in the order of the numbers in the field `label`."""
        return self._pipeline.class_names

    @property
    def sampler(self) -> "Loader":
        """The loader itself, so that trainers such as Lightning can call `loader.sampler.set_epoch`."""
        return self

    @property
    def dataset(self) -> NoReturn:
        """A loader has none, and the `AttributeError` says what to use instead, such as `loader.samples`."""
        # Trainers ask with hasattr. If there were one, Lightning's overfit_batches would rebuild us as a DataLoader.
        raise AttributeError(
            "a Loader has no dataset. For len(loader.dataset), use loader.samples, and for single samples make a "
            "shardwriter Dataset. In place of accelerate's skip_first_batches, call "
            "accelerator.register_for_checkpointing(loader) before save_state and load_state: the loader then goes on "
            "at the exact batch. Without accelerate, use loader.state_dict() and loader.load_state_dict()"
        )

    def __len__(self) -> int:
        """The number of steps that each rank takes in a whole epoch, also when a loaded state has done some."""
        # That is on the loader's own version, whatever a state names. Lightning asks once, and keeps it for all epochs.
        return self._checked_steps()

    def set_epoch(self, epoch: int) -> None:
        """Chooses the epoch that the next pass delivers.

        A loop that finishes each epoch need not call this. A loop that cuts epochs short on several ranks must call it
        on every rank before each pass. If a loaded state stands within this same epoch, the pass goes on from there.

        Args:
            epoch: The number of the epoch, from 0.
        """
        self._passes.set_epoch(values.checked("epoch", epoch, values.whole(0)))
        self._prefetchers.reached(self._passes.cursor)

    def state_dict(self) -> dict[str, Any]:
        """Describes the batches that have been handed over so far.

        The state is the same on every rank while the ranks are in step, so any one of them can save it for all.
        After an epoch's last batch, it stands at the start of the next epoch.

        Returns:
            A small dict that JSON can hold, for `load_state_dict`.
        """
        cursor = self._passes.cursor
        pipeline = self._prefetchers.of(cursor.epoch).pipeline
        mix = pipeline.mix
        return State(cursor, self._settings(pipeline), pipeline.versions, mix.samples, mix.fingerprint).to_dict()

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Has the next pass go on after the last batch that the state counts, without reading any batch again.

        Load the same state on every rank. On another world size or `accumulate`, the rest of the epoch is shared out
        anew and still comes exactly once. Fields, transforms, workers and the data's location may differ as well.

        If the dataset has changed so that this loader's version has another order, the rest of the state's epoch is
        read from the version that the state names. Later epochs are read from the loader's own.

        Args:
            saved: What `state_dict` returned.

        Raises:
            OptionError: The state is from another dataset, batch size, seed or selection, or it needs a version
                that has been cleaned. The message says which.
        """
        state = State.from_dict(saved)
        pipeline = pipeline_for(state, self._pipeline, self._settings(self._pipeline))
        self._check_images_can_share_a_batch(pipeline)
        state.warn_of_older_filter()
        cursor = state.cursor
        continued = cursor.continued_on(self.world_size, self.accumulate)
        steps = self._batching.plan(pipeline.mix, pipeline.config.seed, continued).steps
        if continued.steps > steps:
            raise OptionError(f"the state is at step {continued.steps} of an epoch of {steps}")
        if continued.steps == steps:  # On another world size, all that was left of the epoch may have been padding.
            cursor = cursor.next_epoch()
        self._passes.resume_at(cursor)
        self._prefetchers.resume_at(cursor, pipeline)
        self._warn_of_longer_epoch(self._prefetchers.of(cursor.epoch).pipeline)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """Begins a pass, which delivers this rank's batches up to the end of the epoch.

        A peek at one batch, as in `next(iter(loader))`, changes nothing and leaves nothing running. After a shuffled
        pass that is cut short later, a single rank goes on to the next epoch. One of several ranks starts the epoch
        again with a warning, and the third such pass in a row is an error. An unshuffled pass just starts again.
        """
        if torch.utils.data.get_worker_info() is not None:
            raise OptionError(
                "a Loader takes the place of torch's DataLoader and cannot run inside one: iterate it "
                "directly and set workers=, or give the DataLoader a shardwriter Dataset"
            )
        self._checked_steps()  # The world size may have changed since the loader was made.
        if self._given_rank is None and self._given_world_size is None:
            warn_if_tasks_are_ignored()
        return self._pass()

    def _pass(self) -> Iterator[dict[str, Any]]:
        # The pass begins with the first `next` and not in `__iter__`, because Lightning makes its iterator before it
        # loads a state and sets the epoch.
        current = self._passes.begin(self.world_size)
        try:
            with closing(self._batches_from(current.start)) as batches:
                for batch, reached in batches:
                    self._passes.hand_over(current, reached)
                    self._prefetchers.reached(self._passes.cursor)
                    yield batch
        finally:
            self._passes.end(current)

    def _batches_from(self, cursor: Cursor) -> Generator[tuple[dict[str, Any], Cursor]]:
        """The rest of an epoch, each batch with the cursor after it."""
        start = cursor.continued_on(self.world_size, self.accumulate)
        prefetcher = self._prefetchers.of(start.epoch)
        pipeline = prefetcher.pipeline
        plan = self._batching.plan(pipeline.mix, pipeline.config.seed, start)
        chunks = plan.chunks(self.rank, first_step_alone=pipeline.reader.remote)
        on_substitute = self._note_substitute if self._on_damage == "substitute" else None
        device = None if self._device is None else resolved_device(self._device)
        with closing(prefetcher.run(chunks, start.epoch, on_substitute, device)) as prefetched:
            batches = prefetched if device is None else on_device(prefetched, device)
            for done, batch in enumerate(batches, start.steps + 1):
                # Not at the first batch, at which one rank alone may peek.
                if done == start.steps + 2 and self._agreement:
                    self._agreement.check_pass(pipeline.versions)
                if done < plan.steps:
                    yield batch, start.at_step(done)
                else:
                    # The threads are stopped now, since Lightning takes len() batches and never asks for the end.
                    prefetched.close()
                    yield batch, start.next_epoch()

    def _settings(self, pipeline: Pipeline) -> dict[str, Any]:
        """What the order depends on, and so what a loaded state must agree with."""
        return pipeline.settings() | self._batching.settings()

    def _warn_of_longer_epoch(self, pipeline: Pipeline) -> None:
        steps = self._steps_on(pipeline)
        if steps > self._steps_on(self._pipeline):
            _log.warning(
                "the loaded state's epoch has %d steps, and later epochs have %d, which is what len(loader) gives. "
                "A loop that stops at that number, as Lightning's does, leaves out the rest of this one epoch",
                steps,
                len(self),
            )

    def _steps_on(self, pipeline: Pipeline) -> int:
        return self._batching.steps(pipeline.mix, self.world_size, self.accumulate)

    def _note_substitute(self, damage: DamagedSample) -> None:
        if damage.key not in self.substituted:
            self.substituted.append(damage.key)
            warnings.warn(f"{damage}; another sample takes its place", stacklevel=1)

    def _checked_steps(self) -> int:
        """The steps of a whole epoch on each rank, or an OptionError if there would be none."""
        steps = self._steps_on(self._pipeline)
        if not steps:
            batches = int(self._batching.batches(self._pipeline.mix).sum())
            raise OptionError(
                f"an epoch would have no steps: {counted(self.samples, 'sample makes', 'samples make')} "
                f"{counted(batches, 'full batch', 'full batches')} of {self.batch_size}, "
                f"and world_size × accumulate is {self.world_size * self.accumulate}. "
                "Lower batch_size or pass drop_last=False"
            )
        return steps

    def _check_images_can_share_a_batch(self, pipeline: Pipeline) -> None:
        schema = pipeline.schema
        if schema.any_size and schema.pictures and self._batching.batch_sizes(pipeline.mix).max() > 1:
            raise OptionError(
                "the images differ in size, so they cannot share a batch: pass size= or buckets=, or a crop "
                "among the transforms, or build with --size or --buckets"
            )

    def _warn_of_small_buckets(self) -> None:
        mix = self._pipeline.mix
        small = [
            bucket
            for bucket, samples, batches in zip(mix.buckets, mix.totals, self._batching.batches(mix))
            if samples and not batches
        ]
        if small:
            too_few = f"{self.batch_size} samples" if isinstance(self.batch_size, int) else "a batch's samples"
            warnings.warn(
                f"with drop_last=True, buckets of fewer than {too_few} never train: " + ", ".join(map(str, small)),
                stacklevel=4,  # This points past `__init__` and its decorator, at the user's line.
            )
