"""The Loader under other people's training code: accelerate, Lightning, transformers and a tensor-parallel mesh."""

import json
from pathlib import Path

import pytest
import torch
from helpers import build, keys_of, photo_folder, torchrun

from shardwriter.loaders import Loader


@pytest.fixture
def data(tmp_path):
    build(photo_folder(tmp_path / "photos", 20), tmp_path / "out", size=16)
    return tmp_path / "out"


@pytest.fixture
def fresh_accelerate():
    """accelerate keeps its settings for the whole process."""
    from accelerate.state import AcceleratorState, GradientState

    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


class Recorder(torch.nn.Linear):
    def __init__(self):
        super().__init__(1, 1)
        self.seen = []

    def forward(self, key, **_):
        self.seen += key
        return {"loss": self.weight.sum()}


def test_accelerate_is_told_what_to_use_and_that_resumes_exactly(data, tmp_path, fresh_accelerate):
    from accelerate import Accelerator

    accelerator, loader = Accelerator(cpu=True), Loader(data, 4)
    assert accelerator.prepare(Recorder(), loader)[1] is loader
    with pytest.raises(AttributeError, match=r"use loader\.samples"):
        len(loader.dataset)
    with pytest.raises(AttributeError, match=r"register_for_checkpointing\(loader\)"):
        accelerator.skip_first_batches(loader, 2)
    assert loader.samples == 20

    def train(checkpoint=None):
        accelerator, loader, seen = Accelerator(cpu=True), Loader(data, 4), []
        accelerator.register_for_checkpointing(loader)
        if checkpoint:
            accelerator.load_state(checkpoint)
        for _ in range(loader.epoch, 3):
            for batch in loader:
                seen.append(batch["key"])
                if len(seen) == 7 and not checkpoint:
                    accelerator.save_state(tmp_path / "checkpoint")
        return seen

    assert train()[7:] == train(tmp_path / "checkpoint")


@pytest.mark.filterwarnings("ignore")
def test_lightning_can_overfit_although_it_asks_for_a_dataset(data):
    import lightning

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return self.model(**batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    module = Module()
    module.model = Recorder()
    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=2, overfit_batches=2, **quiet)
    trainer.fit(module, Loader(data, 4, shuffle=False))
    assert module.model.seen == keys_of(Loader(data, 4, shuffle=False))[:8] * 2


@pytest.mark.filterwarnings("ignore")
def test_the_trainer_of_transformers_takes_a_loader_and_resumes_as_the_manual_says(data, tmp_path, fresh_accelerate):
    import transformers

    states = {}

    class SavesState(transformers.TrainerCallback):
        def on_save(self, args, state, control, train_dataloader, **_):
            states[state.global_step] = train_dataloader.state_dict()

    def train(step=None, **settings):
        loader, model = Loader(data, 4), Recorder()
        arguments = transformers.TrainingArguments(
            tmp_path / "run", num_train_epochs=2, save_steps=7, use_cpu=True, report_to=[], **settings
        )
        trainer = transformers.Trainer(model, arguments, callbacks=[SavesState()])
        trainer.get_train_dataloader = lambda: loader
        if step:
            loader.load_state_dict(states[step])
        trainer.train(step and str(tmp_path / "run" / f"checkpoint-{step}"))
        return model.seen

    loader = Loader(data, 4)
    expected = keys_of(loader) + keys_of(loader)
    assert train() == expected
    with pytest.raises(AttributeError, match="load_state_dict"):
        train(7)
    assert train(7, ignore_data_skip=True) == expected[7 * 4 :]


def test_processes_that_share_a_data_rank_get_the_same_batches_of_one_version(data, tmp_path):
    torchrun(4, Path(__file__).with_name("rank_mesh.py"), tmp_path)
    of_mesh, of_one_data_rank = zip(*(json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in range(4)))
    assert Loader(data).version == 2
    assert {one["version"] for one in (*of_mesh, *of_one_data_rank)} == {1}
    assert of_mesh[0] == of_mesh[1] != of_mesh[2] == of_mesh[3]
    assert all(one == of_one_data_rank[0] for one in of_one_data_rank)
    delivered = [key for rank in (0, 2) for keys, _ in of_mesh[rank]["batches"] for key in keys]
    assert sorted(delivered) == sorted(keys_of(Loader(data, version=1)))
