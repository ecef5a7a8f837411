"""What the table of fields says of a dataset's fields."""

import numpy as np
from helpers import build, picture
from test_own_fields import Own, letters, patches

from shardwriter.format.dataset import StoredDataset
from shardwriter.format.fields import Kind, Origin, stored_fields
from shardwriter.loaders import Dataset


def test_the_fields_of_our_encoders(full):
    fields = stored_fields(StoredDataset.open(full).manifest)
    assert {name for name, field in fields.items() if field.spatial} == {"latent", "latent_flip"}
    assert {name for name, field in fields.items() if field.per_caption} == {"clip_text"}
    assert {name for name, field in fields.items() if field.is_picture} == {"image"}
    latent = fields["latent"]
    assert (latent.member, latent.encoder, latent.mirror, latent.std) == ("latent.npy", "latent", "latent_flip", None)


def test_what_is_stored_counts_and_not_the_name(out):
    text = Own("captions", tokens=letters, tokens_flip=letters)
    text.name = "text"
    item = {"image": picture(0), "caption": "a", "mask": np.zeros(3), "hint": "theirs", "latent": 0.5}
    fields = stored_fields(build([item], out, encoders=[text, Own("pixels", grid=patches, grid_flip=patches)]))
    own = ("mask", "hint", "latent", "tokens", "grid")
    assert [(fields[name].kind, fields[name].origin, fields[name].spatial, fields[name].mirror) for name in own] == [
        (Kind.ARRAY, Origin.MEMBER, True, None),
        (Kind.TEXT, Origin.METADATA, False, None),
        (Kind.NUMBER, Origin.METADATA, False, None),
        (Kind.ARRAY, Origin.MEMBER, False, "tokens_flip"),
        (Kind.ARRAY, Origin.MEMBER, True, "grid_flip"),
    ]


def test_the_names_of_metadata_do_not_change_the_default_fields(out):
    build([{"image": picture(0), "target_size": "large", "txt": "theirs"}], out)
    sample = Dataset(out)[0]
    assert sample["target_size"].tolist() == [48, 64]
    assert "txt" not in sample
