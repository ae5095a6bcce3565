"""What a source holds and rlle does not use, or should not use, is named."""

import logging
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import COLOURS, encode, ok, picture, run
from PIL import Image

from rlle.data.items import BrokenItem, FileItem
from rlle.data.labels import EXAMPLE
from rlle.data.listing import listed
from rlle.data.marks import HEADER, written_hash
from rlle.data.opening import open_source
from rlle.errors import InputError

RNG = np.random.default_rng(0)
PHOTO = picture(COLOURS["red"], RNG)
MASK = Image.fromarray(np.pad(np.full((10, 10), 255, np.uint8), 15))
DICOM = bytes(128) + b"DICM" + bytes(64)


def write(paths, content=b""):
    for path in map(Path, paths.split() if isinstance(paths, str) else paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        content.save(path) if isinstance(content, Image.Image) else path.write_bytes(content)


def labels(source, known=()):
    return [item.label for item in listed(open_source(source, "train"), known) if not isinstance(item, BrokenItem)]


def unread(source, split=None):
    """Return why each picture can't be read, by its name."""
    return {Path(item.path).name: item.reason for item in open_source(source, split) if isinstance(item, BrokenItem)}


@pytest.fixture(params=["folder", "zip", "gztar"])
def published(request):
    """Name the folder `d`, or an archive of it."""
    return lambda: "d" if request.param == "folder" else shutil.make_archive("packed", request.param, "d")


@pytest.mark.parametrize("top", ["d", "d/train", "d/images"])
@pytest.mark.parametrize("split", ["train", None])
def test_unread_pictures_say_their_kind_and_their_class_is_named(published, top, split, caplog):
    write(f"{top}/cat/1.jpg {top}/dog/2.jpg {top}/dog/2.NEF {top}/dog/2.json {top}/dog/Thumbs.db")
    write(f"{top}/bone/1.dcm {top}/bone/IM0002 {top}/bone/1.2.840.3", DICOM)
    write(f"{top}/bone/large.bin", DICOM + bytes(2 << 20))
    write(f"{top}/cat/3.jpg_large", encode(PHOTO, "JPEG"))
    write("d/test/cat/9.jpg" if top == "d/train" else "")
    write(f"{top}/dog/4.NEF")
    reasons = unread(published(), split)
    assert sorted(reasons) == ["1.2.840.3", "1.dcm", "3.jpg_large", "4.NEF", "IM0002", "large.bin"]
    assert "name does not end as an image's does" in reasons.pop("3.jpg_large")
    assert "camera raw" in reasons.pop("4.NEF")
    assert all("does not read DICOM" in reason for reason in reasons.values())
    assert ("have no images: bone." in caplog.text) == (split == "train")


@pytest.mark.parametrize("pattern", ["d/*", "d/*/*", "d/{label}/*"])
def test_a_pattern_has_them_too(pattern):
    write("d/cat/1.jpg d/cat/1.dcm d/dog/2.jpg d/bone/3.dcm d/bone/4.dcm")
    assert labels(pattern) == ["cat", "dog"] and list(unread(pattern)) == ["3.dcm", "4.dcm"]


def test_so_has_an_archive_beside_its_only_folder_of_images():
    write("d/cat/2020/1.jpg d/cat/2021/2.jpg d/bone/1.dcm")
    assert list(unread(shutil.make_archive("a", "zip", "d"))) == ["1.dcm"]


def test_unread_pictures_get_error_rows_and_exit_3_unless_an_image_lies_beside_them(task, model):
    shutil.copytree(task.test, "d")
    write("d/red/000.dcm d/red/001.png.dcm", DICOM)
    commands = [("score", "d", "--model", model), ("evaluate", "--data", "d", "--model", model)]
    assert len(ok(*commands[0]).rows) == 36 and not ok(*commands[1]).json["unreadable"]
    write("d/red/1.dcm", DICOM)
    write("d/red/2.jpg_large", encode(PHOTO, "JPEG"))
    scored, evaluated = (run(*command, expect=3) for command in commands)
    assert [row["path"] for row in scored.rows if row["error"]] == ["d/red/1.dcm", "d/red/2.jpg_large"]
    assert [row["path"] for row in evaluated.json["unreadable"]] == ["d/red/1.dcm", "d/red/2.jpg_large"]
    assert evaluated.json["in_distribution"]["n"] == 36


def test_a_source_of_nothing_readable_says_what_it_holds(model):
    write("d/1.dcm d/2.dcm", DICOM)
    assert ["DICOM" in row["error"] for row in run("score", "d", "--model", model, expect=3).rows] == [True, True]
    refused = run("evaluate", "--data", "d", "--model", model)
    assert "No readable images in d" in refused.error and "DICOM" in refused.err


def test_a_data_sets_usual_companions_get_no_warning(published, caplog):
    write("d/cat/1.jpg d/cat/1.xml d/dog/2.jpg d/dog/desktop.ini d/meta/notes.txt d/paper.pdf d/mean.npy d/LICENSE")
    assert labels(published()) == ["cat", "dog"] and not caplog.text


def test_empty_classes_are_named(caplog):
    write("d/cat/1.jpg d/dog/2.jpg d/fox/more.zip e/cat/train/1.jpg e/cat/test/2.jpg e/dog/train/3.dcm")
    write("e/elk/train/4.jpg e/elk/test/5.jpg")
    Path("d/owl").mkdir()
    assert labels("d") == ["cat", "dog"] and "no images: fox, owl." in caplog.text
    assert "an archive" in unread("d")["more.zip"]
    assert labels("e") == ["cat", "elk"] and "no images: dog." in caplog.text
    assert list(unread("e", "train")) == ["3.dcm"]
    write("f/1.jpg f/2.jpg")
    Path("f/labels.csv").write_text("file,label\n1.jpg,cat\n2.jpg,dog\n3.jpg,yak\n")
    assert labels("f") == ["cat", "dog"] and "no images: yak." in caplog.text
    np.savez("a.npz", images=np.zeros((2, 4, 4), np.uint8), labels=[0, 2], classes=["cat", "emu", "dog"])
    assert labels("a.npz") == ["cat", "dog"] and "no images: emu." in caplog.text


def test_images_outside_the_splits_are_counted(published, caplog):
    caplog.set_level(logging.INFO)
    write("d/train/a/1.jpg d/test/a/2.jpg d/extra/a/3.jpg d/extra/a/4.jpg d/train_old/a/5.jpg")
    assert labels(published()) == ["a"] and "not used: 2 in extra, 1 in train_old." in caplog.text


def test_a_fourth_channel_of_an_array_is_named_unless_it_is_opaque(caplog):
    images = RNG.integers(0, 256, (2, 5, 5, 4), np.uint8)
    np.savez("banded.npz", images=images)
    images[..., 3] = 255
    np.savez("opaque.npz", images=images)
    assert len(list(open_source("opaque.npz"))) == 2 and not caplog.text
    assert len(list(open_source("banded.npz"))) == 2 and "taken for opacity" in caplog.text


@pytest.mark.parametrize(
    ("photo", "mask"),
    [
        ("d/{0}/{1}.jpg", "d/{0}/{1}.png"),
        ("d/{0}/{1}.tif", "d/{0}/{1}.png"),
        ("d/{0}/{1}.png", "d/{0}/{1}_mask.png"),
        ("d/{0}/scan ({1}).png", "d/{0}/scan ({1})_mask_1.png"),
        ("d/{0}/images/{1}.png", "d/{0}/masks/{1}.png"),
        ("d/{0}/{0}{1}.jpg", "d/masks/{0}{1}.png"),
        ("d/train/{0}/Imgs/{1}.jpg", "d/train/{0}/Imgs/{1}.png"),
    ],
)
def test_masks_are_left_out_unless_the_source_is_exact(photo, mask, caplog):
    photos = {photo.format(name, number): name for name in ("crack", "fray") for number in range(3)}
    write(photos, PHOTO)
    write([mask.format(name, number) for name in ("crack", "fray") for number in range(3)], MASK)
    assert len(labels("d:exact")) == 12 and not caplog.text
    assert {item.path: item.label for item in listed(open_source("d", "train"))} == photos
    assert "6 images of d that look like masks" in caplog.text and "write 'd:exact'" in caplog.text


def test_a_picture_that_a_person_marked_is_never_taken_for_a_mask():
    write("d/1.jpg d/2.jpg d/3.jpg", PHOTO)
    write("d/1.png d/2.png d/3.png", MASK)
    rows = [f"{file},a,{written_hash(FileItem(str(file), None).digest())}" for file in sorted(Path("d").iterdir())]
    Path("labels.csv").write_text("\n".join([HEADER, *rows]))
    assert len(listed(open_source("labels.csv"))) == 6


def test_the_hashes_of_a_reviewed_table_are_never_its_labels():
    write("d/1.jpg", PHOTO)
    Path("labels.csv").write_text(f"path,rlle_hash\nd/1.jpg,{written_hash(FileItem('d/1.jpg', None).digest())}")
    assert [item.label for item in listed(open_source("labels.csv"))] == [None]


def test_masks_in_an_archive_are_left_out():
    write("d/a/1.jpg d/a/2.jpg d/b/3.jpg", PHOTO)
    write("d/a/1.png d/a/2.png d/b/3.png", MASK)
    kept = listed(open_source(shutil.make_archive("packed", "zip", "d")))
    assert [Path(item.path).name for item in kept] == ["1.jpg", "2.jpg", "3.jpg"]


def test_photos_that_are_only_named_like_masks_are_none(caplog):
    write(
        " ".join(f"d/{name}/{n}.{suffix}" for name in ("mask", "bare") for n in "123" for suffix in ("jpg", "png")),
        PHOTO,
    )
    assert len(labels("d")) == 12 and not caplog.text


@pytest.mark.parametrize("name", ["no_label", "_unlabeled", "Unsorted", "not labelled", "ToLabel"])
def test_a_folder_of_images_without_a_label_is_left_out_unless_it_is_meant(name, caplog):
    write(["d/cat/1.jpg", "d/dog/2.jpg", f"d/{name}/3.jpg"])
    assert name in labels("d", known=[name]) and name in labels("d:exact") and not caplog.text
    assert labels("d") == ["cat", "dog"] and f"images of {name} in d" in caplog.text


@pytest.mark.parametrize("name", ["unknown", "Unknown", "(unknown)"])
def test_the_label_unknown_marks_examples(name, caplog):
    write(["d/cat/1.jpg", f"d/{name}/2.jpg"])
    assert {item.label for item in listed(open_source("d"), with_examples=True)} == {"cat", EXAMPLE}
    assert not caplog.text
    assert labels("d") == ["cat"] and "that are labelled unknown" in caplog.text
    with pytest.raises(InputError, match=r"Every image of .* is labelled unknown"):
        labels(f"d/{name}/*")


def test_unknown_is_a_class_where_the_model_has_it_or_the_source_is_exact():
    write("d/cat/1.jpg d/unknown/2.jpg")
    assert labels("d:exact") == ["cat", "unknown"]
    write("d/(unknown)/3.jpg")
    items = listed(open_source("d"), ["cat", "unknown"], with_examples=True)
    assert [item.label for item in items] == [EXAMPLE, "cat", "unknown"]


def test_classes_that_differ_in_case_can_both_be_kept(published, caplog):
    write("d/train/Cardigan/1.jpg d/train/cardigan/2.jpg d/train/cardigan/3.jpg d/test/Cardigan/4.jpg")
    source = published()
    assert labels(source) == ["cardigan"] * 3 and f"write '{source}:exact'" in caplog.text
    caplog.clear()
    assert labels(f"{source}:exact") == ["Cardigan", "cardigan", "cardigan"]
    assert labels(f"{source}:test:exact") == ["Cardigan"] and not caplog.text


def test_exact_labels_of_a_table_train_and_evaluate(task):
    names = {"red": "Cardigan", "green": "cardigan", "blue": "NULL"}
    rows = (f"{file},{names[file.parent.name]}\n" for file in sorted(task.test.glob("*/*.png")))
    Path("t.csv").write_text("path,label\n" + "".join(rows))
    trained = ok(*task.without_data, "--data", "t.csv#label:exact", "--head-steps", 5)
    assert trained.json["model"]["classes"] == sorted(names.values())
    assert "3 classes" in ok("evaluate", "--data", "t.csv").err
    assert "already uses" in run("score", "t.csv:exact", "-o", "t.csv").error
