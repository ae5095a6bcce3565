"""An output never overwrites an input, however that is spelt."""

from pathlib import Path

import pytest

from rlle.data.outputs import check_outputs
from rlle.errors import InputError


@pytest.fixture(autouse=True)
def _files(_isolated):
    Path("saved").mkdir()
    for name in ("t.csv", "odd#name:test", "shard-0.tar", "shard-1.tar", "saved/model.safetensors", "saved/notes"):
        Path(name).touch()
    Path("link.csv").symlink_to("t.csv")


@pytest.mark.parametrize(
    ("source", "output"),
    [
        ("t.csv", "link.csv"),
        ("t.csv#dx:test:exact", "t.csv"),
        ("odd#name:test", "odd#name:test"),
        ("shard-{0..1}.tar:train", "shard-1.tar"),
        ("{label}-*.tar", "shard-0.tar"),
        ("hf:saved", "saved/model.safetensors"),
        ("new", "new"),
    ],
)
def test_an_input_is_refused(source, output):
    with pytest.raises(InputError, match="already uses that file"):
        check_outputs([output], inputs=[source])


@pytest.mark.parametrize(("source", "output"), [("*", "t.csv"), ("hf:saved", "saved/notes"), ("digits:test", "t.csv")])
def test_a_file_that_only_lies_among_the_inputs_is_not(source, output):
    check_outputs([output], inputs=[source])
