"""WebDataset's and Hugging Face's files, read by their own rules."""

import io
import json
import tarfile
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from helpers import encode
from PIL import Image

from rlle.data.opening import open_source
from rlle.errors import UnreadableImageError

FILES = [encode(Image.new("L", (2, 2), shade)) for shade in range(3)]
CELLS = [{"bytes": file, "path": None} for file in FILES]
NAMES = {"_type": "ClassLabel", "names": ["cat", "dog"]}
IMAGE = {"_type": "Image"}


def write_tar(members, mode="w"):
    """Each member is `name=content`."""
    with tarfile.open("a.tar", mode) as archive:
        for name, _, text in (member.partition("=") for member in members.split()):
            entry = tarfile.TarInfo(name)
            entry.size = len(text)
            archive.addfile(entry, io.BytesIO(text.encode()))


def write_parquet(columns, features=None, path="a.parquet"):
    metadata = {"huggingface": json.dumps({"info": {"features": features}})} if features else None
    pyarrow.parquet.write_table(pyarrow.table(columns, metadata=metadata), path)


def read(source):
    return [(item.read(), item.label) for item in open_source(source, "train")]


@pytest.mark.parametrize("mode", ["w", "w:gz"])
@pytest.mark.parametrize(
    "members",
    [
        "0.jpg=a 0.cls=1 1.jpg=b 1.cls=2 0.jpg=c 0.cls=3",
        "0.cls=1 0.jpg=a 0.cls=2 0.jpg=b 0.cls=3 0.jpg=c",
        "0.jpg=a 0.cls=1 0.png=b 0.cls=2 1.jpg=c 1.cls=3",
        '0.jpg=a 0.json={"label":1} 1.jpg=b 1.json={"label":2} 0.json={"label":3} 0.jpg=c',
        "2.cls=3 0.jpg=a 1.jpg=b 0.cls=1 2.jpg=c 1.cls=2",
    ],
    ids=["key again", "one key", "two formats", "json", "any order"],
)
def test_each_image_keeps_the_label_of_its_own_sample(members, mode):
    write_tar(members, mode)
    assert sorted(read("a.tar")) == [(b"a", "1"), (b"b", "2"), (b"c", "3")]


def test_images_of_one_name_have_paths_that_lead_back_to_them():
    write_tar("0.jpg=a 0.cls=1 1.jpg=b 1.cls=2 0.jpg=c")
    found = [(item.path, item.label) for item in open_source("a.tar")]
    assert found == [("a.tar#0.jpg", "1"), ("a.tar#2#0.jpg", None), ("a.tar#1.jpg", "2")]
    Path("labels.csv").write_text("a.tar#2#0.jpg,x\na.tar#0.jpg,y\n")
    assert read("labels.csv") == [(b"c", "x"), (b"a", "y")]


@pytest.mark.parametrize("title", ["labels", "tags"])
@pytest.mark.parametrize(
    "feature", [*({"_type": kind, "feature": NAMES} for kind in ("List", "LargeList", "Sequence")), [NAMES]]
)
def test_a_list_of_class_labels_has_its_names(title, feature):
    write_parquet({"image": CELLS + CELLS[:1], title: [[1], [0], [0, 1], [-1]]}, {"image": IMAGE, title: feature})
    assert [label for _, label in read("a.parquet")] == ["dog", "cat", None, None]


@pytest.mark.parametrize("features", [{"photo": IMAGE}, None], ids=["described", "plain"])
@pytest.mark.parametrize(
    "other", [[b"\x01" * 16] * 3, [{"bytes": b"RIFF", "path": "a.wav"}] * 3], ids=["hash", "sound"]
)
def test_other_bytes_before_the_images_are_passed_over(features, other, caplog):
    write_parquet({"other": other, "photo": CELLS, "label": list("abc")}, features)
    assert read("a.parquet") == list(zip(FILES, "abc", strict=True)) and not caplog.text


def test_view_types():
    images, labels = pyarrow.array(FILES, pyarrow.binary_view()), pyarrow.array(list("abc"), pyarrow.string_view())
    write_parquet({"image": images, "kind": labels})
    assert pyarrow.parquet.read_schema("a.parquet").field("image").type == pyarrow.binary_view()
    assert read("a.parquet#kind") == list(zip(FILES, "abc", strict=True))


def test_a_second_column_of_images_and_a_class_without_rows_are_named(caplog):
    write_parquet(
        {"mask": CELLS[::-1], "image": CELLS, "label": [0] * 3}, {"mask": IMAGE, "image": IMAGE, "label": NAMES}
    )
    assert read("a.parquet") == [(file, "cat") for file in FILES]
    assert "not its other images: mask." in caplog.text and "have no images: dog." in caplog.text


def test_a_class_may_be_in_only_one_of_the_shards(caplog):
    for number in range(2):
        write_parquet({"image": CELLS[:1], "label": [number]}, {"label": NAMES}, f"train-{number}.parquet")
    assert [label for _, label in read(".")] == ["cat", "dog"] and not caplog.text
    Path("teaser.png").touch()
    assert len(read(".")) == 2 and "not read: ./teaser.png" in caplog.text


def test_a_list_of_images_gives_its_only_one():
    write_parquet({"images": [CELLS[:1], CELLS]}, {"images": {"_type": "List", "feature": IMAGE}})
    one, several = open_source("a.parquet")
    assert one.read() == FILES[0]
    with pytest.raises(UnreadableImageError, match="holds 3 images"):
        several.read()


def test_a_table_of_paths_has_its_class_names():
    for name in "ab":
        Path(f"{name}.jpg").write_text(name)
    write_parquet({"file_name": ["a.jpg", "b.jpg"], "label": [1, 0]}, {"label": NAMES}, "metadata.parquet")
    assert read("metadata.parquet") == read(".") == [(b"a", "dog"), (b"b", "cat")]
