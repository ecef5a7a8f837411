import json
from dataclasses import replace
from pathlib import Path

import pytest

from shardwriter import values
from shardwriter.errors import OptionError
from shardwriter.options import BuildOptions, ClipOptions, GeometryOptions, SourceOptions, VaeOptions
from shardwriter.storage import OptionsFor


def test_settings_keep_the_names_and_order_of_format_1():
    stored = json.loads((Path(__file__).parent / "data/format-1/manifest.json").read_text())["settings"]
    assert [name for name in BuildOptions().settings() if name in stored] == list(stored)


def test_the_options_of_one_stage_are_parsed_alone():
    assert GeometryOptions(size="768x512", background="black") == GeometryOptions(size=(768, 512), background=(0, 0, 0))
    assert SourceOptions(captions=Path("a.csv"), split="none") == SourceOptions.parse({"captions": ["a.csv"]})
    assert VaeOptions.parse({"vae": "a", "vae_scale": "0.5", "batch_size": "8"}).batch_size == 8


@pytest.mark.parametrize(
    ("kind", "given", "message"),
    [
        (ClipOptions, {"precision": "fp8"}, "--precision takes one of auto, fp32, bf16, fp16, not 'fp8'"),
        (VaeOptions, {"flip": True}, "--flip needs --vae"),
        (VaeOptions, {"vae_scal": 1}, "no option 'vae_scal' .did you mean 'vae_scale'"),
        (GeometryOptions, {"size": "64x32", "fit": "short-side"}, "takes one number as --size"),
    ],
)
def test_one_stage_refuses_what_a_build_refuses(kind, given, message):
    for options in (kind, BuildOptions):
        with pytest.raises(OptionError, match=message):
            options.parse(given)


def test_a_copy_keeps_storage_options_to_their_kind_of_store():
    options = BuildOptions(source_storage_options=OptionsFor("s3://bucket", {"key": "secret"}))
    assert replace(options, workers=2).source_access.kind == "s3"


def test_a_refusal_shows_the_value_unless_it_holds_secrets():
    with pytest.raises(OptionError, match=r"^epoch= takes a whole number from 0 up, not -1$"):
        values.checked("epoch", -1, values.whole(0))
    for name in ("storage_options", "--source-storage-options"):
        with pytest.raises(OptionError) as refusal:
            values.checked(name, "{secret", values.mapping)
        assert "secret" not in str(refusal.value)
