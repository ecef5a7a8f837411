"""From a stretch of the plan to checked bytes, a batch at a time."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from shardwriter.errors import DamagedError, NotFoundError
from shardwriter.format.checksum import checksum
from shardwriter.format.dataset import StoredDataset
from shardwriter.format.index import member_columns, read_member
from shardwriter.loaders.decode.assemble import Raw
from shardwriter.loaders.decode.damage import DamagedSample
from shardwriter.loaders.io.fetch import Fetch, LocalFetch, RangeFetch, ShardFile, Spans
from shardwriter.loaders.pipeline import Feed
from shardwriter.loaders.plan.epoch_plan import Stretch
from shardwriter.loaders.plan.order import BLOCK_BYTES, WINDOW_BLOCKS
from shardwriter.loaders.plan.rng import Draws, hashed, seed_of
from shardwriter.loaders.transforms.transform import Choices

MOST_SUBSTITUTES = 32
DOWNLOAD_BYTES = BLOCK_BYTES * WINDOW_BLOCKS  # of one stretch, as a rule

Assemble = Callable[[Raw], dict[str, Any]]


@dataclass(frozen=True)
class Reader:
    feed: Feed
    datasets: Sequence[StoredDataset]  # the feed's, with stores that wait out an outage
    epoch: int
    requests: Executor  # for remote reads
    substituted: list[str] | None = None  # the keys of damaged samples; None makes damage an error

    def open(self, stretch: Stretch) -> "OpenStretch":
        return OpenStretch(self, stretch).start()

    def open_each(self, stretches: Iterable[Stretch]) -> Iterator["OpenStretch"]:
        """Downloads are held until their stretch is done, so one that is far larger than a window comes in parts.
        That is so of the last, which has every bucket's short batch, and where samples differ much in size."""
        for stretch in stretches:
            whole = OpenStretch(self, stretch)
            if not self.feed.remote or whole.read_bytes.sum() <= 1.5 * DOWNLOAD_BYTES:
                yield whole.start()
                continue
            part_of_step = (np.cumsum(whole.read_bytes) - whole.read_bytes) // DOWNLOAD_BYTES
            firsts = np.unique(part_of_step, return_index=True)[1].tolist()
            for first, stop in pairwise([*firsts, len(stretch.sizes)]):
                yield self.open(stretch.between(first, stop))


class OpenStretch:
    """Making one reads the indexes that it needs."""

    def __init__(self, reader: Reader, stretch: Stretch) -> None:
        feed, self._reader, self.stretch = reader.feed, reader, stretch
        self._bounds = [0, *np.cumsum(stretch.sizes).tolist()]
        shards, places = feed.view.resolve(stretch.shards, stretch.positions, reader.epoch)
        self._rows = feed.rows.take(reader.datasets, shards, places, reader.requests if feed.remote else None)
        self._datasets = feed.view.dataset_of(shards)
        # An occurrence, not a stored sample, is what draws: each repeat gets its own augmentation.
        self._seeds = hashed(stretch.positions, hashed(stretch.shards, seed_of(feed.seed, reader.epoch, "draws")))
        self._choices = Choices.plain(self._rows["caption_count"])
        for number, transform in enumerate(feed.assembler.transforms):
            transform.choose(self._choices, Draws(self._seeds).fork(number))

        distinct, self._file_of_sample = np.unique(shards, return_inverse=True)
        self._files = [self._file(shard) for shard in distinct.tolist()]
        self._fields = feed.assembler.reads
        columns = [[self._column(field, part) for field in self._fields] for part in range(3)]
        offsets, sizes, checksums = (np.array(some).T.ravel() for some in columns)
        files = np.repeat(self._file_of_sample, len(self._fields))
        self._spans = Spans(files, offsets, sizes.astype(np.int64), checksums)
        self._fetch: Fetch
        read_before = np.concatenate([[0], np.cumsum(self._spans.sizes)])
        self.read_bytes = np.diff(read_before[np.array(self._bounds) * len(self._fields)])  # for each step

    def start(self) -> "OpenStretch":
        """Opens its files or, for a remote dataset, starts its downloads."""
        feed, requests = self._reader.feed, self._reader.requests
        stored_bytes = float(feed.view.sample_bytes[self._datasets].sum())
        if feed.remote and self._fields:
            wanted = self._with_other_flips() if feed.cache else self._spans
            self._fetch = RangeFetch(self._files, wanted, stored_bytes, feed.link, requests, feed.cache)
        else:
            self._fetch = local = LocalFetch(self._files if self._fields else [], self._spans)
            local.read_ahead(stored_bytes, feed.link.always)
        return self

    def pixels(self) -> np.ndarray:
        """How many the images of each step have, once they are decoded."""
        view = self._reader.feed.view
        if view.any_size:
            return np.add.reduceat(self._rows["width"].astype(np.int64) * self._rows["height"], self._bounds[:-1])
        return np.asarray(np.prod(view.buckets, axis=1)[self.stretch.buckets] * self.stretch.sizes)

    def batch(self, step: int, assemble: Assemble) -> dict[str, Any]:
        try:
            return assemble(self._read(step))
        except DamagedSample as damage:
            if self._reader.substituted is None:
                raise DamagedError(str(damage)) from None
            return self._substitute(step, damage, assemble)

    def _read(self, step: int) -> Raw:
        start, stop, width = self._bounds[step], self._bounds[step + 1], len(self._fields)
        members = slice(start * width, stop * width)
        try:
            data = self._fetch.read(members)
            expected = self._spans.checksums[members].tolist()
            if list(map(checksum, data)) != expected:
                for at in range(len(data)):
                    if checksum(data[at]) != expected[at]:
                        data[at] = self._read_again(members.start + at, at // width)
        except NotFoundError as error:
            datasets = [self._reader.datasets[which] for which in np.unique(self._datasets[start:stop])]
            raise next((told for one in datasets if (told := one.explain(error)) is not error), error) from None
        return Raw(
            rows=self._rows[start:stop],
            members={field: data[at::width] for at, field in enumerate(self._fields)},
            datasets=self._datasets[start:stop],
            choices=self._choices.between(start, stop),
            seeds=self._seeds[start:stop],
            padding=np.full(stop - start, self.stretch.padding[step]),
        )

    def _read_again(self, member: int, place: int) -> bytes:
        file, *span = (int(array[member]) for array in self._spans)
        sample, field = divmod(member, len(self._fields))
        key = self._rows["key"][sample].decode()
        try:
            return read_member(self._files[file].store, self._files[file].name, key, self._fields[field], *span)
        except DamagedError as error:
            raise DamagedSample(str(error), place, key) from error

    def _substitute(self, step: int, damage: DamagedSample, assemble: Assemble) -> dict[str, Any]:
        """The step with other samples of its bucket in the damaged ones' places, marked as padding."""
        assert self._reader.substituted is not None
        samples, counts = slice(*self._bounds[step : step + 2]), self._reader.feed.view.counts
        shards, positions = self.stretch.shards[samples].copy(), self.stretch.positions[samples].copy()
        single = Stretch(shards, positions, *(column[step : step + 1] for column in self.stretch[2:]))
        bucket = int(single.buckets[0])
        ends = np.cumsum(counts[:, bucket], dtype=np.int64)
        tries = np.zeros(len(shards), int)
        while tries[damage.place] < MOST_SUBSTITUTES:
            at = damage.place
            if not tries[at] and damage.key not in self._reader.substituted:
                self._reader.substituted.append(damage.key)
                warnings.warn(f"{damage}; another sample takes its place", stacklevel=1)
            tries[at] += 1
            pick = Draws(self._seeds[samples]).fork("substitute", int(tries[at])).below(ends[-1])[at]
            shards[at] = shard = np.searchsorted(ends, pick, "right")
            positions[at] = int(counts[shard, : bucket + 1].sum()) - (ends[shard] - pick)
            try:
                raw = self._reader.open(single)._read(0)
                return assemble(raw._replace(padding=raw.padding | (tries > 0)))
            except DamagedSample as more:
                damage = more
        raise DamagedError(f"{damage}, and so are the {MOST_SUBSTITUTES} samples that were tried before it")

    def _with_other_flips(self) -> Spans:
        """A cache gets both latents of a sample, so that the next epoch finds whichever it draws."""
        fields = [field for pair in self._reader.feed.assembler.flipped_fields.items() for field in pair]
        more = [
            Spans(self._file_of_sample, *(self._rows[column] for column in member_columns(field))) for field in fields
        ]
        return Spans(*map(np.concatenate, zip(self._spans, *more)))

    def _file(self, shard: int) -> ShardFile:
        feed = self._reader.feed
        which = int(feed.view.dataset_of(np.array(shard)))
        dataset, number = self._reader.datasets[which], shard - int(feed.view.first_shards[which])
        return ShardFile(dataset.shards, dataset.table.name(number), int(dataset.table.shards["checksum"][number]))

    def _column(self, field: str, part: int) -> np.ndarray:
        """A flipped sample reads its flipped latent, and only that."""
        column: np.ndarray = self._rows[member_columns(field)[part]]
        if flipped := self._reader.feed.assembler.flipped_fields.get(field):
            return np.where(self._choices.flipped, self._rows[member_columns(flipped)[part]], column)
        return column
