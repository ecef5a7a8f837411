"""Models that do not fit on a device together, on a CPU that is given a budget."""

import gc
import weakref

import pytest
import torch
from helpers import build, photo_folder, stored

from shardwriter.encoders import turns
from shardwriter.encoders.model import Model
from shardwriter.encoders.protocol import QueueingEncoder
from shardwriter.encoders.runtime import Runtime
from shardwriter.errors import ShardwriterError

DEVICE = torch.device("cpu", 1)  # Its number tells it from host memory.


class Card:
    def __init__(self, capacity):
        self.capacity, self.networks, self.arrivals = capacity, weakref.WeakSet(), 0

    def require(self, more):
        if sum(network.size for network in self.networks) + more > self.capacity:
            raise torch.OutOfMemoryError


class Network:
    """Its weights take `size`, and each input of a batch takes 2 more."""

    def __init__(self, card, size):
        self.card, self.size = card, size

    def to(self, device):
        self.card.networks.discard(self)
        if device == DEVICE:
            self.card.require(self.size)
            self.card.networks.add(self)
            self.card.arrivals += 1
        return self

    def __call__(self, batch):
        assert self in self.card.networks
        self.card.require(2 * len(batch))
        return (batch + self.size,)


class OnCard(QueueingEncoder):
    reads, chunk_size, queues = "pixels", 4, True

    def __init__(self, card, name, size):
        self.name, self.fields, self.identity = name, [name], {"size": size}
        place = lambda network, dtype: network.to(DEVICE)  # noqa: E731
        self.model = Model(Network(card, size), lambda: Network(card, size), place, Runtime(DEVICE, "fp32"))

    def start(self, images):
        outputs = self.model.start(Network.__call__, [torch.tensor([[image.mean()] for image in images])])
        return lambda: [{self.name: row.numpy()} for row in outputs()[0][0]]


@pytest.fixture(autouse=True)
def _empty_device():
    yield
    gc.collect()  # An error's traceback may still hold the models.


def built_on(card, photos, out):
    build(photos, out, size=8, shard_samples=10, encoders=[OnCard(card, "small", 6), OnCard(card, "large", 15)])
    return {path: (sample["small"].item(), sample["large"].item()) for path, sample in stored(out).items()}


@pytest.mark.parametrize("capacity", [20, 22], ids=["at loading", "on one input"])
def test_models_that_do_not_fit_together_take_long_turns(tmp_path, capacity):
    photos = photo_folder(tmp_path / "photos", 100)
    roomy, tight = Card(100), Card(capacity)
    assert built_on(roomy, photos, tmp_path / "roomy") == built_on(tight, photos, tmp_path / "tight")
    assert roomy.arrivals == 2
    assert 2 < tight.arrivals <= 4  # for ten shards
    gc.collect()
    assert not turns.are_taken()


@pytest.mark.parametrize(("capacity", "problem"), [(14, "a model does not fit"), (16, "one input does not fit")])
def test_a_model_that_does_not_fit_alone_is_an_error(photos, out, capacity, problem):
    with pytest.raises(ShardwriterError, match=problem):
        built_on(Card(capacity), photos, out)


@pytest.mark.parametrize(
    ("precision", "value", "types"),
    [
        ("fp16", 1e3, [torch.float16, torch.bfloat16]),
        ("bf16", torch.nan, [torch.bfloat16]),
        ("fp32", torch.nan, [torch.float32]),
    ],
)
def test_a_language_model_that_overflows_goes_no_further_than_bfloat16(precision, value, types):
    placed = []

    def place(network, dtype):
        placed.append(dtype)
        return network.to(dtype)

    def read():
        return torch.tensor(1e3)

    model = Model(read(), read, place, Runtime(DEVICE, precision), widest=torch.bfloat16)
    [(output,)] = model.start(lambda weight, batch: (weight * batch.to(weight.dtype),), [torch.tensor([value])])()
    assert placed == types
    torch.testing.assert_close(output, torch.tensor([1e3 * value]), rtol=0.01, atol=0, equal_nan=True)
