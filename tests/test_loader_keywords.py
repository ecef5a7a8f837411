"""The keywords of the Loader and the Dataset: declared once, spelt out in both, and documented."""

import inspect
import pickle
import re

import pytest
from helpers import build, jpeg, keys_of

from shardwriter.errors import OptionError
from shardwriter.loaders import Dataset, Loader
from shardwriter.loaders.config import DataConfig


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keywords") / "data"
    build(({"image": jpeg(n, (16, 16))} for n in range(6)), folder)
    return folder


def documented(cls):
    """The entries under `Args:`, by name."""
    section = inspect.getdoc(cls).partition("\nArgs:\n")[2].partition("\n\n")[0]
    entries = re.findall(r"^    (\w+): (.*(?:\n        .*)*)", section, re.MULTILINE)
    return dict(entries)


def test_the_signatures_and_the_declaration_agree():
    declared = {keyword.name: keyword.metadata["default"] for keyword in DataConfig.keywords()}
    of_dataset, of_loader = inspect.signature(Dataset).parameters, inspect.signature(Loader).parameters
    assert {name: one.default for name, one in of_dataset.items() if name != "data"} == declared
    assert {name: of_loader.get(name) for name in of_dataset} == dict(of_dataset)


@pytest.mark.parametrize("cls", [Loader, Dataset])
def test_every_keyword_method_and_property_is_documented(cls):
    assert list(documented(cls)) == list(inspect.signature(cls).parameters)
    public = [member for name, member in vars(cls).items() if not name.startswith("_") and member is not None]
    assert all(inspect.getdoc(member) for member in public)


def test_a_shared_keyword_is_described_in_the_same_words():
    assert documented(Dataset).items() <= documented(Loader).items()


@pytest.mark.parametrize("cls", [Loader, Dataset])
@pytest.mark.parametrize(
    ("keywords", "told"),
    [
        ({"feilds": []}, "no keyword 'feilds' .did you mean 'fields'"),
        ({"val_share": 0.1}, "val_share= needs split="),
        ({"split": "test"}, "split= takes one of train, val, not 'test'"),
        ({"seed": None}, "seed= takes a whole number"),
        ({"size": 32, "buckets": 64}, "not both"),
        ({"buckets": 32}, "buckets=32 is smaller than bucket_step=64"),
    ],
)
def test_both_classes_refuse_the_same_mistakes(data, cls, keywords, told):
    with pytest.raises(OptionError, match=told):
        cls(data, **keywords)


def test_a_misspelling_of_the_loaders_own_keywords_gets_a_suggestion_too(data):
    with pytest.raises(OptionError, match="did you mean 'batch_size'"):
        Loader(data, batchsize=2)


def test_a_warning_of_the_constructor_points_at_the_caller(out):
    build([{"image": jpeg(0, (32, 128))}, *({"image": jpeg(n, (64, 64))} for n in range(1, 4))], out)
    with pytest.warns(UserWarning, match="never train") as caught:
        Loader(out, 2, buckets=64, bucket_step=16, drop_last=True)
    assert caught[0].filename == __file__


class Named(Loader):
    def __init__(self, data, *, name, **keywords):
        super().__init__(data, 2, **keywords)
        self.name = name


def test_a_subclass_adds_keywords_and_can_be_pickled(data):
    keys = keys_of(Loader(data))[:4]
    loader = Named(data, name="mine", keys=(key for key in keys))
    copied = pickle.loads(pickle.dumps(loader))
    assert copied.name == "mine"
    assert sorted(keys_of(copied)) == sorted(keys)


def test_a_dataset_that_fits_its_images_can_be_pickled(data):
    assert pickle.loads(pickle.dumps(Dataset(data, size=8)))[0]["image"].shape == (3, 8, 8)
