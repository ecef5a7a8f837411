"""Which epoch a pass delivers: after peeks, breaks, `set_epoch`, and states of this release and the first."""

import json
import shutil
from itertools import islice
from pathlib import Path

import pytest
import torch
from helpers import build, jpeg, keys_of

from shardwriter.errors import OptionError
from shardwriter.loaders import DropCaption, Loader

RANKS = [{}, {"rank": 1, "world_size": 2}]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("epochs") / "data"
    build(({"image": jpeg(n, (16, 16))} for n in range(24)), folder, shard_samples=7)
    return folder


def epoch_of(data, epoch, **keywords):
    loader = Loader(data, **keywords)
    loader.set_epoch(epoch)
    return keys_of(loader)


@pytest.mark.parametrize("ranks", RANKS)
def test_a_peek_changes_nothing(data, ranks):
    loader = Loader(data, **ranks)
    fresh = loader.state_dict()
    for _ in range(5):
        next(iter(loader))
    assert (loader.state_dict(), loader.epoch) == (fresh, 0)

    seen = []
    for batch in loader:  # as a callback that logs a few images might
        state = loader.state_dict()
        assert state != fresh
        next(iter(loader))
        assert (loader.state_dict(), loader.epoch) == (state, state["epoch"])
        seen += batch["key"]
    assert seen == epoch_of(data, 0, **ranks)
    assert keys_of(loader) == epoch_of(data, 1, **ranks)


def test_an_iterator_that_is_kept_after_a_peek_does_not_hold_the_state_back(data):
    loader = Loader(data)
    kept = iter(loader)
    next(kept)
    assert keys_of(loader) == epoch_of(data, 0)
    assert loader.epoch == loader.state_dict()["epoch"] == 1


def test_on_one_rank_a_pass_that_is_cut_short_is_followed_by_the_next_epoch(data):
    loader = Loader(data)
    for epoch in range(4):
        assert loader.epoch == epoch
        assert keys_of(islice(loader, 2)) == epoch_of(data, epoch)[:2]
        state = loader.state_dict()
        assert next(iter(loader))["key"] == epoch_of(data, epoch + 1)[:1]
        assert loader.state_dict() == state
    loader.load_state_dict(state)
    assert next(iter(loader))["key"] == epoch_of(data, 3)[2:3]
    assert keys_of(loader) == epoch_of(data, 3)[2:]


def test_on_several_ranks_it_starts_again_and_the_third_time_is_an_error(data, caplog):
    loader, expected = Loader(data, **RANKS[1]), epoch_of(data, 0, **RANKS[1])
    assert keys_of(islice(loader, 3)) == expected[:3]
    next(iter(loader))
    assert not caplog.text
    assert keys_of(islice(loader, 3)) == expected[:3]
    assert "epoch 0 starts again" in caplog.text
    with pytest.raises(OptionError, match="set_epoch"):
        keys_of(islice(loader, 3))
    loader.set_epoch(1)
    assert keys_of(loader) == epoch_of(data, 1, **RANKS[1])


def test_a_rank_that_alone_takes_a_few_batches_stays_in_step(data):
    loaders = [Loader(data, rank=rank, world_size=2) for rank in range(2)]
    for _ in range(4):
        list(islice(loaders[0], 3))
        assert len(set(keys_of([*loaders[0], *loaders[1]]))) == 24


@pytest.mark.parametrize("ranks", RANKS)
def test_set_epoch_overrules_and_an_unshuffled_pass_just_starts_again(data, ranks):
    loader, unshuffled = Loader(data, **ranks), Loader(data, shuffle=False, **ranks)
    for _ in range(4):
        loader.set_epoch(2)
        assert keys_of(islice(loader, 3)) == epoch_of(data, 2, **ranks)[:3]
        assert keys_of(islice(unshuffled, 3)) == epoch_of(data, 0, shuffle=False, **ranks)[:3]
    assert unshuffled.epoch == 0


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("ranks", RANKS)
@pytest.mark.parametrize("limit", [1, 3])
def test_lightning_with_a_limit_on_batches(data, tmp_path, ranks, limit):
    import lightning

    class Watch(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.seen = torch.nn.Parameter(torch.ones(())), []

        def training_step(self, batch):
            self.seen += batch["key"]
            return self.weight**2

        def validation_step(self, batch):
            pass

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    def fit(resume=None):
        saving = lightning.pytorch.callbacks.ModelCheckpoint(
            tmp_path / ("again" if resume else "run"), "{step}", every_n_train_steps=1, save_top_k=-1
        )
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        limits = {"max_epochs": 4, "limit_train_batches": limit, "limit_val_batches": 2}
        trainer = lightning.Trainer(callbacks=[saving], accelerator="cpu", **limits, **quiet)
        trainer.fit(module := Watch(), Loader(data, **ranks), Loader(data, **ranks), ckpt_path=resume)
        return module.seen

    expected = [key for epoch in range(4) for key in epoch_of(data, epoch, **ranks)[:limit]]
    assert fit() == expected
    for step in (1, 2, 3):
        assert fit(tmp_path / "run" / f"step={step}.ckpt") == expected[step:], step


def test_states_of_the_first_release_resume_at_the_exact_batch(tmp_path):
    """The archive has two datasets, states saved on them, and the two passes that the release delivered after each."""
    shutil.unpack_archive(Path(__file__).parent / "data" / "states-1.zip", tmp_path)
    cases = [json.loads(line) for line in (tmp_path / "states.jsonl").read_text().splitlines()]
    assert len(cases) == 5
    for case in cases:
        named = case["data"]
        data = tmp_path / named if isinstance(named, str) else {tmp_path / name: named[name] for name in named}
        loader = Loader(data, transforms=[DropCaption(0.3)], **case["keywords"])
        loader.load_state_dict(case["state"])
        assert loader.state_dict().items() >= (case["state"] | {"samples": loader.samples}).items()
        assert [[batch["caption"] for batch in loader] for _ in range(2)] == case["captions"]


def test_a_state_from_an_epochs_last_step_goes_on_at_the_next_and_a_replay_is_noticed(data, caplog):
    first = Loader(data, 4)
    state = [first.state_dict() for _ in first][-1]
    for start, noticed in [(1, False), (0, True)]:
        resumed = Loader(data, 4)
        resumed.load_state_dict(state)
        assert resumed.epoch == 1
        resumed.set_epoch(start)
        list(resumed)
        assert ("had completed it" in caplog.text) == noticed


def test_a_state_whose_filter_took_other_samples_is_refused(data, caplog):
    loader = Loader(data, 4, where="width > 0")
    state = [loader.state_dict() for _ in loader][1]
    with pytest.raises(OptionError, match=f"took {loader.samples + 1} samples"):
        loader.load_state_dict(state | {"samples": loader.samples + 1})
    del state["samples"]
    loader.load_state_dict(state)
    assert "may now take other samples" in caplog.text
