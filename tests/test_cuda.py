"""What only a CUDA device can show. The other tests of encoders and training also use one where there is one."""

import numpy as np
import pytest
import torch
from helpers import build, photo_folder, stored

from shardwriter.encoders import turns
from shardwriter.encoders.model import Model
from shardwriter.encoders.runtime import Runtime
from shardwriter.loaders import CannyHint, Loader, RandomFlip, ToFloat

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


def assert_same_fields(dataset, reference, tolerance):
    expected = stored(reference)
    assert stored(dataset).keys() == expected.keys()
    for path, sample in stored(dataset).items():
        for name in ("latent", "latent_flip", "latent_std", "clip_image", "clip_text", "text_hidden", "text_pooled"):
            if name in expected[path]:
                ours, theirs = sample[name].astype("f4"), expected[path][name].astype("f4")
                assert np.linalg.norm(ours - theirs) <= tolerance * np.linalg.norm(theirs), (path, name)


@pytest.mark.parametrize("precision, tolerance", [("fp32", 5e-4), ("fp16", 1e-2), ("bf16", 5e-2)])
@pytest.mark.parametrize("pipeline", ["sdxl", "flux"])
def test_every_encoder_agrees_with_the_cpu(
    tmp_path, tiny_vae, tiny_clip, tiny_pipeline, pipeline, precision, tolerance
):
    photos = photo_folder(tmp_path / "photos", 150)
    options = {"buckets": 64, "bucket_step": 8, "flip": True, "latent_std": True, "shard_samples": 70, "batch_size": 3}
    options |= {"vae": tiny_vae, "clip": tiny_clip, "text_encoder": tiny_pipeline(pipeline), "text_length": 16}
    build(photos, tmp_path / "cpu", device="cpu", precision="fp32", **options)
    build(photos, tmp_path / "cuda", device="cuda", precision=precision, **options)
    assert_same_fields(tmp_path / "cuda", tmp_path / "cpu", tolerance)


@pytest.fixture
def little_memory():
    """Leaves this process 300 MB more than it holds."""
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(0).total_memory
    yield lambda: torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 300e6) / total)
    torch.cuda.set_per_process_memory_fraction(1.0)


def test_a_batch_that_does_not_fit_is_halved(tmp_path, tiny_vae, little_memory):
    photos = photo_folder(tmp_path / "photos", 48)
    options = {"size": 512, "vae": tiny_vae, "precision": "fp32", "shard_samples": 48}
    build(photos, tmp_path / "roomy", batch_size=2, **options)
    torch.cuda.empty_cache()
    failures = torch.cuda.memory_stats()["num_ooms"]
    little_memory()
    build(photos, tmp_path / "tight", batch_size=48, **options)
    assert torch.cuda.memory_stats()["num_ooms"] > failures
    assert_same_fields(tmp_path / "tight", tmp_path / "roomy", 5e-4)


@pytest.mark.parametrize("processes", [0, 2])
def test_batches_equal_the_cpus_while_the_gpu_lags_behind(full, processes):
    """A buffer that went to the next copy too soon would show, since each batch is read long after it is dropped."""
    keywords = {"transforms": [RandomFlip(0.5), CannyHint(), ToFloat()], "seed": 3}
    work, copies = torch.randn(8192, 8192, device="cuda"), []
    for batch in Loader(full, 2, device="cuda", processes=processes, **keywords):
        work @ work
        copies.append({name: value.clone() for name, value in batch.items() if isinstance(value, torch.Tensor)})
    for copy, batch in zip(copies, Loader(full, 2, **keywords), strict=True):
        assert {"image", "latent", "clip_text"} <= copy.keys()
        for name, tensor in copy.items():
            assert tensor.is_cuda
            assert torch.equal(tensor.cpu(), batch[name]), name


def test_a_state_counts_the_batches_handed_over_and_not_the_one_copied_ahead(full):
    loader = Loader(full, 2, device="cuda")
    batches = iter(loader)
    keys = [next(batches)["key"] for _ in range(3)]
    resumed = Loader(full, 2, device="cuda")
    resumed.load_state_dict(loader.state_dict())
    assert keys + [batch["key"] for batch in resumed] == [batch["key"] for batch in Loader(full, 2)]


def test_models_that_do_not_fit_together_take_turns(little_memory):
    def read():
        layer = torch.nn.Linear(7000, 7000, bias=False)  # 196 MB
        torch.nn.init.eye_(layer.weight)
        return layer

    runtime, inputs = Runtime(torch.device("cuda", 0), "fp32"), torch.rand(2, 7000)
    little_memory()
    models = [Model(read(), read, lambda layer, dtype: layer.to(runtime.device, dtype), runtime) for _ in range(2)]
    assert turns.are_taken()
    # Each is moved away while its work may still be queued.
    unfinished = [model.start(lambda layer, batch: (layer(batch),), [inputs]) for model in models * 2]
    for finish in unfinished:
        torch.testing.assert_close(finish()[0][0], inputs)
