"""The table of images, and how it is stored."""

from dataclasses import replace

import numpy as np
import pytest

from rlle.checkpoints import packing
from rlle.checkpoints.table import AddedBy, ImageTable, LearntBy, Repeat, Role, Row


def row(name, role, group=None, **columns):
    return Row(digest=name.encode() * 16, role=role, group=(group or name).encode() * 16, **columns)


def roles(table):
    return {each.digest[:1].decode(): each.role for each in table}


def test_an_image_is_in_it_once_and_keeps_its_place():
    with pytest.raises(ValueError, match="twice"):
        ImageTable([row("a", Role.TRAINING), row("a", Role.HELD_OUT)])
    table = ImageTable([row("a", Role.TRAINING), row("b", Role.TRAINING)])
    table = table.put([row("c", Role.TRAINING), row("a", Role.UNKNOWN)])
    assert list(roles(table).items()) == [("a", Role.UNKNOWN), ("b", Role.TRAINING), ("c", Role.TRAINING)]


@pytest.mark.parametrize("role", [Role.TRAINING, Role.CROSS_FITTED, Role.UNKNOWN])
def test_an_image_stops_being_held_out_when_its_group_is_fitted(role):
    table = ImageTable([row("a", Role.HELD_OUT, "g"), row("b", Role.HELD_OUT)]).put([row("c", role, "g")])
    assert roles(table) == {"a": Role.IDLE, "b": Role.HELD_OUT, "c": role}


def test_the_group_of_what_trained_the_backbone_never_calibrates():
    table = ImageTable([row("a", Role.TRAINING, "g")]).after_training(LearntBy.BACKBONE).with_new_heads()
    table = table.put([row("b", Role.CROSS_FITTED, "g"), row("c", Role.HELD_OUT, "g"), row("d", Role.CROSS_FITTED)])
    assert roles(table) == {"a": Role.TRAINING, "b": Role.TRAINING, "c": Role.IDLE, "d": Role.CROSS_FITTED}


def test_repeats_train_where_the_source_listed_them():
    first = row("a", Role.TRAINING, label="x", repeats=(Repeat("y", 2), Repeat("x", 4)))
    table = ImageTable([first, row("b", Role.TRAINING, label="z"), row("c", Role.TRAINING, label="w")])
    assert [each.digest[:1].decode() + each.label for each in table.training_samples] == ["ax", "bz", "ay", "cw", "ax"]


@pytest.mark.parametrize("size", [1e-9, 1.0, 1e9])
def test_every_column_survives_packing_and_features_keep_three_digits_at_any_scale(size):
    features = (size * np.random.default_rng(0).uniform(0.01, 1, (3, 8))).astype(np.float32)
    rows = [
        row("a", Role.CROSS_FITTED, "g", label="é", path="caf\udce9/1.png", repeats=(Repeat("x", 1),), corrected=True),
        row("b", Role.UNKNOWN, added_by=AddedBy.TEACH, learnt_by=LearntBy.HEADS, checked=True, labels_only=True),
        row("c", Role.IDLE, label="gone", learnt_by=LearntBy.BACKBONE),
    ]
    table = ImageTable([replace(each, features=values) for each, values in zip(rows, features, strict=True)])
    table = table.with_repulsion("noise", [row("d", Role.REPULSION)]).with_repulsion("train", rows[:1])
    packed = packing.pack(table, 8)
    unpacked = packed.unpack()
    for old, new in zip(table, unpacked, strict=True):
        columns = set(Row.__slots__) - {"features", "is_stored", "path"}
        assert all(getattr(old, name) == getattr(new, name) for name in columns) and not new.path
    np.testing.assert_allclose(np.stack([each.features for each in unpacked.having(0, 1, 3, 5)]), features, rtol=5e-4)
    assert list(unpacked.repulsion) == ["noise", "train"] and packed.features.nbytes == 2 * features.size
    assert packing.pack(unpacked, 8).features.equal(packed.features)


def test_beyond_the_limit_only_what_cannot_be_found_again_keeps_its_features(monkeypatch):
    monkeypatch.setattr(packing, "MOST_FEATURE_BYTES", 40)
    rows = [row("a", Role.TRAINING), row("b", Role.TRAINING, added_by=AddedBy.TEACH), row("c", Role.UNKNOWN)]
    rows = [replace(each, features=np.ones(8, np.float32)) for each in rows]
    assert [each.features is not None for each in packing.pack(ImageTable(rows), 8).unpack()] == [False, True, True]
    stored = packing.pack(ImageTable(rows[:1]), 8).unpack()
    assert all(each.features is not None for each in packing.pack(stored.put(rows[1:]), 8).unpack())
