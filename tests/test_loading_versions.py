"""Loaders and their states while the dataset changes: versions, resuming across them, and removed samples."""

import json
import logging
import shutil
from itertools import islice
from pathlib import Path

import pytest
import torch
from helpers import Counting, build, keys_of, photo_folder, plain, torchrun, write

import shardwriter
from shardwriter.errors import DatasetError, OptionError
from shardwriter.loaders import Dataset, DropCaption, Loader

FIELDS = ["image", "caption", "source"]


@pytest.fixture
def data(tmp_path, out):
    build(photo_folder(tmp_path / "photos", 20), out, buckets=64, bucket_step=16, shard_samples=6)
    return out


def update(data):
    build(write(data.parent / "photos", {"001.txt": "edited"}), data, update=True)


def append(data):
    build(photo_folder(data.parent / "more", 9, start=30), data, append=True)


def add(data):
    shardwriter.add(data, encoders=[Counting()], quiet=True)


def add_scores(data, score_of):
    rows = "".join(f"{n:03d}.jpg,{score_of(n)}\n" for n in range(20))
    table = write(data.parent, {"scores.csv": "source,score\n" + rows}) / "scores.csv"
    shardwriter.add(data, table=table, on="source", quiet=True)


def remove(data, numbers=(3, 4, 11)):
    shardwriter.remove(data, [f"{n:03d}.jpg" for n in numbers], on="source", quiet=True)


def loader_of(data, **keywords):
    return Loader(data, 2, **{"fields": FIELDS} | keywords)


def stopped(loader, steps=3):
    """A state as it comes back from JSON, and the rest of its epoch."""
    batches = iter(loader)
    list(islice(batches, steps))
    return json.loads(json.dumps(loader.state_dict())), plain(batches)


def resumed(loader, state):
    loader.load_state_dict(state)
    return loader


def test_a_loader_keeps_the_version_that_it_was_made_on(data):
    reference = loader_of(data)
    expected = plain([*reference, *reference])
    running, unused, dataset = loader_of(data), loader_of(data), Dataset(data, fields=FIELDS)
    samples, batches = plain(Dataset(data, fields=FIELDS)), iter(running)
    first = next(batches)
    for change in (update, append, remove, add):
        change(data)
    assert plain([first, *batches, *running]) == plain([*unused, *unused]) == expected
    assert plain(dataset) == samples
    assert (running.version, dataset.version, loader_of(data).version) == (1, 1, 5)


def test_after_clean_a_loader_says_what_happened(data):
    used, unused = loader_of(data), loader_of(data)
    list(used)
    update(data)
    shardwriter.clean(data)
    for read in (lambda: list(used), lambda: list(unused), lambda: loader_of(data, version=1)):
        with pytest.raises(DatasetError, match=r"version 1 .*clean"):
            read()


def test_a_version_reproduces_an_old_run_and_a_mix_has_one_for_each_dataset(data, tmp_path):
    expected, copy = plain(loader_of(data)), shutil.copytree(data, tmp_path / "copy")
    update(data)
    assert plain(loader_of(data, version=1)) == expected != plain(loader_of(data))
    assert loader_of([data, copy]).version == Dataset({data: 1, copy: 2}).version == [2, 1]
    assert loader_of([data, copy], version=[1, None]).version == [1, 1]
    with pytest.raises(OptionError, match="for each dataset, and got 1 for 2 datasets"):
        loader_of([data, copy], version=1)
    with pytest.raises(OptionError, match="version= takes a whole number from 1"):
        loader_of(data, version="latest")
    with pytest.raises(DatasetError, match="no version 3: the newest is 2"):
        loader_of(data, version=3)


def test_a_state_fits_a_version_with_the_same_order_even_after_clean(data):
    state, rest = stopped(loader_of(data))
    add(data)
    shardwriter.clean(data)
    loader = resumed(loader_of(data, fields=[*FIELDS, "mean"]), state)
    assert loader.state_dict()["dataset_versions"] == [2]
    batches = list(loader)
    assert all(len(batch.pop("mean")) for batch in batches)
    assert plain(batches) == rest


@pytest.mark.parametrize("change", [update, append])
def test_an_epoch_is_finished_on_its_own_version_and_the_next_is_on_the_loaders(data, change):
    state, rest = stopped(loader_of(data))
    change(data)
    fresh, loader = loader_of(data), resumed(loader_of(data), state)
    fresh.set_epoch(1)
    assert (loader.version, len(loader), loader.state_dict()) == (2, len(fresh), state)
    loader.set_epoch(0)
    later_state, later_rest = stopped(loader, 2)
    assert plain(resumed(loader_of(data), later_state)) == later_rest == rest[2:]
    assert loader.state_dict() == fresh.state_dict()
    assert plain(loader) == plain(fresh)


def test_set_epoch_leaves_the_states_version(data):
    state, _ = stopped(loader_of(data))
    append(data)
    loader = resumed(loader_of(data), state)
    loader.set_epoch(1)
    loader.set_epoch(0)
    assert plain(loader) == plain(loader_of(data))


def test_a_filter_that_takes_as_many_but_other_samples_does_not_pass_for_the_same(data):
    add_scores(data, lambda n: int(n < 10))
    state, rest = stopped(loader_of(data, where="score > 0"), 2)
    add_scores(data, lambda n: int(1 <= n <= 10))
    assert plain(resumed(loader_of(data, where="score > 0"), state)) == rest


def test_a_state_says_why_its_epoch_cannot_be_finished(data):
    first = loader_of(data)
    state, _ = stopped(first)
    append(data)
    add(data)
    with pytest.raises(OptionError, match=r"saved on version 1.*has no field 'mean'.*set_epoch\(0\)"):
        loader_of(data, fields=["mean"]).load_state_dict(state)
    between_epochs = first.state_dict()  # At the start of an epoch, a state needs nothing of its version.
    shardwriter.clean(data)
    with pytest.raises(OptionError, match=r"saved on version 1, which has been cleaned.*set_epoch\(0\)"):
        loader_of(data).load_state_dict(state)
    assert len(keys_of(resumed(loader_of(data), between_epochs))) == 29


@pytest.mark.filterwarnings("ignore")
def test_lightning_finishes_the_old_epoch_and_takes_all_of_the_longer_ones(data, tmp_path):
    import lightning

    class Watch(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.seen = torch.nn.Parameter(torch.ones(())), []

        def training_step(self, batch):
            self.seen += batch["key"]
            return self.weight**2

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    def fit(epochs, resume=None):
        saving = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=4, save_top_k=-1)
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(callbacks=[saving], accelerator="cpu", max_epochs=epochs, **quiet)
        trainer.fit(module := Watch(), Loader(data, fields=[]), ckpt_path=resume)
        return module.seen

    first_epoch = fit(1)
    append(data)
    newest = Loader(data, fields=[])
    newest.set_epoch(1)
    assert fit(3, tmp_path / "step=4.ckpt") == first_epoch[4:] + keys_of([*newest, *newest])


def test_states_of_the_first_release_resume_after_the_dataset_has_changed(tmp_path):
    shutil.unpack_archive(Path(__file__).parent / "data" / "states-1.zip", tmp_path)
    cases = [json.loads(line) for line in (tmp_path / "states.jsonl").read_text().splitlines()]
    for name in {case["data"] for case in cases if isinstance(case["data"], str)}:
        build(photo_folder(tmp_path / "more", 3), tmp_path / name, append=True)
    for case in cases:
        named = case["data"]
        data = tmp_path / named if isinstance(named, str) else {tmp_path / name: named[name] for name in named}
        loader = resumed(Loader(data, transforms=[DropCaption(0.3)], **case["keywords"]), case["state"])
        assert loader.version not in (1, [1, 1])
        if case["state"]["done"]:
            assert [batch["caption"] for batch in loader] == case["captions"][0]
        assert loader.state_dict()["dataset_versions"] not in ([1], [1, 1])


@pytest.mark.parametrize(
    "numbers", [(3, 4, 11), range(1, 20, 5), range(1, 20)], ids=["some", "a bucket", "all but one"]
)
def test_an_older_version_substitutes_what_was_removed(data, numbers):
    before = list(loader_of(data))
    remove(data, numbers)
    gone = {f"{n:03d}.jpg" for n in numbers}
    batches = list(loader_of(data, version=1))
    for old, new in zip(before, batches, strict=True):
        assert new["padding"].tolist() == [source in gone for source in old["source"]]
        assert gone.isdisjoint(new["source"])
        assert all(a == b or padding for a, b, padding in zip(old["key"], new["key"], new["padding"]))
    assert plain(loader_of(data, version=1)) == plain(batches)


def test_a_state_from_before_a_removal_does_not_bring_the_samples_back(data, caplog):
    state, rest = stopped(loader_of(data), 1)
    remove(data, range(10))
    with caplog.at_level(logging.WARNING):
        batches = list(resumed(loader_of(data), state))
    assert len(batches) == len(rest)
    assert all(int(source[:3]) >= 10 for batch in batches for source in batch["source"])
    assert "leaves out the rest of this one epoch" in caplog.text


def test_a_dataset_on_an_older_version_gives_no_removed_sample(data):
    before = list(Dataset(data, fields=["source"]))
    remove(data, [3])
    dataset = Dataset(data, fields=["source"], version=1)
    for old, new in zip(before, dataset, strict=True):
        assert new["source"] != "003.jpg"
        assert new["padding"] == (old["source"] == "003.jpg") == (old["key"] != new["key"])
    (key,) = [sample["key"] for sample in before if sample["source"] == "003.jpg"]
    with pytest.raises(KeyError):
        dataset[key]
    with pytest.raises(DatasetError, match="has been removed since"):
        list(Loader(data, keys=[key], version=1))


def test_ranks_open_the_same_version_although_commits_land_between_them(data, tmp_path):
    torchrun(2, Path(__file__).with_name("rank_versions.py"), tmp_path)
    first, second = (json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in range(2))
    assert first.pop("alone") == 2
    assert sorted(first.pop("keys") + second.pop("keys")) == sorted(keys_of(Loader(data, version=1)))
    assert "pass the same version= on every rank" in first.pop("error") + second.pop("error")
    assert first == second == {"loader": 1, "dataset": 1, "again": 2, "other way round": 2}
