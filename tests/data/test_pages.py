"""Each page of a TIFF is an image, wherever the file comes from."""

import io
import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
from helpers import COLOURS, encode, ok, picture, run, strange_picture
from PIL import Image

import rlle
from rlle.data.images.pixels import Decoding
from rlle.data.items import BytesItem
from rlle.data.listing import listed
from rlle.data.opening import open_source, open_sources
from rlle.data.pages import pages_of

RNG = np.random.default_rng(0)
PAGES = [picture(colour, RNG) for colour in COLOURS.values()]
NAMES = ["scan.tif", "scan.tif#1", "scan.tif#2"]


def joined(first, *others, kind="TIFF"):
    # Copies, because Pillow leaves one format's options on an image.
    return encode(first.copy(), kind, save_all=True, append_images=[each.copy() for each in others])


@pytest.fixture(autouse=True)
def _scan(_isolated):
    Path("d/cat").mkdir(parents=True)
    Path("d/cat/scan.tif").write_bytes(joined(*PAGES))


def shown(source):
    """Return each image's label, and which of the pages its pixels are."""
    pages = [page.tobytes() for page in PAGES]
    return [(item.label, pages.index(item.open(Decoding()).tobytes())) for item in open_source(source, "train")]


def write_table(path, *rows):
    Path(path).write_text("path,label\n" + "\n".join(rows))
    return path


@pytest.mark.parametrize("kind", ["folder", "glob", "zip", "tar", "gztar"])
def test_pages_in_a_folder_or_an_archive(kind):
    source = {"folder": "d", "glob": "d/*/*.tif"}.get(kind) or shutil.make_archive("packed", kind, "d")
    assert shown(source) == [("cat", 0), ("cat", 1), ("cat", 2)]
    items = list(open_source(source))
    assert [item.path.rpartition("/")[2] for item in items] == NAMES
    assert len({item.digest() for item in items}) == 3


@pytest.mark.parametrize("source", ["d/cat/scan.tif", "-"])
def test_score_gives_each_page_a_row(model, source):
    rows = ok("score", source, "--model", model, stdin=b"d/cat/scan.tif\n").rows
    assert [row["path"] for row in rows] == [f"d/cat/{name}" for name in NAMES]
    assert [row["label"] for row in rows] == list(COLOURS)


@pytest.mark.parametrize("start", ["d/cat/", "d.zip#cat/", "/another/machine/cat/"])
def test_a_table_names_all_pages_by_the_file_or_each_by_itself(start):
    shutil.make_archive("d", "zip", "d")
    assert shown(write_table("t.csv", f"{start}scan.tif,a")) == [("a", 0), ("a", 1), ("a", 2)]
    assert shown(write_table("t.csv", f"{start}scan.tif#2,a", f"{start}scan.tif,b")) == [("a", 2), ("b", 0)]


@pytest.mark.parametrize("start", ["d/cat/", "d.zip#cat/"])
def test_a_table_may_name_only_further_pages(start):
    shutil.make_archive("d", "zip", "d")
    assert shown(write_table("t.csv", f"{start}scan.tif#1,a")) == [("a", 1)]


def test_a_page_that_is_not_there_gets_an_error_row(model):
    rows = run("score", write_table("t.csv", "d/cat/scan.tif#3,a"), "--model", model, expect=3).rows
    assert [(row["path"], bool(row["error"])) for row in rows] == [("d/cat/scan.tif#3", True)]


@pytest.mark.parametrize("packed", [False, True])
def test_a_folders_own_table_labels_each_page(packed, caplog):
    write_table("d/cat/labels.csv", "scan.tif,a", "scan.tif#1,b", "scan.tif#2,a")
    source = shutil.make_archive("packed", "zip", "d/cat") if packed else "d/cat"
    assert shown(source) == [("a", 0), ("b", 1), ("a", 2)] and not caplog.text


def test_a_table_beside_the_folder_names_no_page_twice():
    table = write_table("t.csv", "d/cat/scan.tif,a", "d/cat/scan.tif#1,b")
    assert len(list(open_sources(["d", table]))) == 3


def test_all_pages_of_a_mask_are_left_out():
    Path("d/cat/scan_mask.tif").write_bytes(joined(*[Image.new("L", (48, 40))] * 3))
    assert [Path(item.path).name for item in listed(open_source("d"))] == NAMES


def test_a_scorer_gives_a_files_worst_page(model):
    scorer = rlle.Scorer(model)
    flawed = joined(PAGES[0], strange_picture(RNG), PAGES[2])
    Path("flawed.tif").write_bytes(flawed)
    rows = scorer.score(["flawed.tif", PAGES[1], flawed])
    assert [row.path for row in rows] == ["flawed.tif#1", "#1", "#2#1"]
    assert (rows[0].verdict, rows[1].label, rows[2].verdict) == ("unknown", "green", "unknown")


def test_a_damaged_page_has_its_own_error_and_is_the_worst(model):
    data = Path("d/cat/scan.tif").read_bytes()
    Path("d/cat/scan.tif").write_bytes(data[:-2000])
    assert [bool(row["error"]) for row in run("score", "d", "--model", model, expect=3).rows] == [False, False, True]
    assert rlle.Scorer(model).score(["d/cat/scan.tif"])[0].error


def pyramid(**options):
    pixels, file = np.asarray(PAGES[0].resize((128, 128))), io.BytesIO()
    with tifffile.TiffWriter(file) as writer:
        for step in (1, 2, 4):
            writer.write(pixels[::step, ::step], photometric="rgb", metadata=None, **options if step > 1 else {})
    return file.getvalue()


@pytest.mark.parametrize(
    "data",
    [pyramid(subfiletype=1), pyramid(), *(joined(*PAGES, kind=kind) for kind in ("GIF", "PNG", "WEBP", "MPO"))],
    ids=["marked pyramid", "unmarked pyramid", "GIF", "APNG", "WebP", "MPO"],
)
def test_a_pyramid_an_animation_and_a_photo_with_a_preview_are_one_picture(data):
    (item,) = pages_of(BytesItem("upload", None, data))
    assert item.open(Decoding()).size == Image.open(io.BytesIO(data)).size


def test_pages_under_another_name_get_an_error_row(model):
    Path("d/cat/scan.tif").rename("d/cat/scan.png")
    (row,) = run("score", "d", "--model", model, expect=3).rows
    assert "name must end in .tif" in row["error"]
