import csv
import io
import json
import os
import shutil
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from helpers import ok, run
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from rlle.data import items
from rlle.data.images.pixels import Decoding
from rlle.data.opening import open_source


def listed(source, split=None):
    return [(item.path, item.label) for item in open_source(source, split)]


def touch(*paths):
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()


def add_to_tar(archive, name, content):
    entry = tarfile.TarInfo(name)
    entry.size = len(content)
    archive.addfile(entry, io.BytesIO(content))


def write_source(kind, folder):
    """Save the images of a folder of classes as another kind of source, and return its name."""
    files = sorted(folder.glob("*/*.png"))
    labels = [file.parent.name for file in files]
    classes = sorted(set(labels), reverse=True)
    if kind == "glob":
        return f"{folder}/*/*.png"
    if kind in ("zip", "tar", "gztar", "xztar"):
        return shutil.make_archive("images", kind, folder.parent, folder.name)
    if kind == "shards":
        for shard in range(2):
            with tarfile.open(f"shard-{shard}.tar", "w") as archive:
                for number in range(shard * 18, shard * 18 + 18):
                    add_to_tar(archive, f"{number:04}.png", files[number].read_bytes())
                    add_to_tar(archive, f"{number:04}.cls", labels[number].encode())
        return "shard-*.tar"
    if kind == "csv":
        Path("labels.csv").write_text("".join(f"{file},{file.parent.name}\n" for file in files))
        return "labels.csv"
    if kind == "npz":
        images = np.stack([np.asarray(Image.open(file)) for file in files])
        np.savez_compressed("images.npz", images=images, labels=[classes.index(x) for x in labels], classes=classes)
        return "images.npz"
    metadata = {"huggingface": json.dumps({"info": {"features": {"label": {"names": classes}}}})}
    columns = {
        "img": [{"bytes": file.read_bytes(), "path": file.name} for file in files],
        "label": [classes.index(label) for label in labels],
    }
    pyarrow.parquet.write_table(pyarrow.table(columns, metadata=metadata), "images.parquet", row_group_size=10)
    return "images.parquet"


@pytest.mark.parametrize("kind", ["glob", "zip", "tar", "gztar", "xztar", "shards", "csv", "npz", "parquet"])
def test_every_kind_of_source_has_the_folders_pixels_and_labels(task, kind):
    expected, found = (list(open_source(each, "train")) for each in (task.test, write_source(kind, task.test)))
    assert [item.label for item in found] == [item.label for item in expected]
    assert [item.open(Decoding()).tobytes() for item in found] == [item.open(Decoding()).tobytes() for item in expected]
    assert len({item.path for item in found}) == 36


@pytest.mark.parametrize("kind", ["gztar", "npz"])
def test_images_that_are_no_files_give_the_folders_results(task, model, kind):
    source = write_source(kind, task.test)
    expected, rows = (ok("score", each, "--model", model).rows for each in (task.test, source))
    assert [row["epistemic"] for row in rows] == [row["epistemic"] for row in expected]
    expected, report = (ok("evaluate", "--data", each, "--model", model).json for each in (task.test, source))
    assert report["in_distribution"]["nll"] == expected["in_distribution"]["nll"]
    trained = ok(*task.without_data, "--data", source, "--head-steps", 5, "--mode", "joint", "--epochs", 1)
    assert trained.json["model"]["classes"] == ["blue", "green", "red"]


def test_rows_name_the_file_and_the_member(task):
    assert listed(Path(write_source("zip", task.test)).name)[0] == ("images.zip#test/blue/000.png", "blue")
    assert listed(write_source("npz", task.test))[13] == ("images.npz#images/13", "green")
    assert listed(write_source("parquet", task.test))[35] == ("images.parquet#35", "red")


def test_folders_nest_follow_links_and_skip_litter(task):
    touch("d/cat/2020/a.JPG", "d/cat/._a.jpg", "d/cat/notes.txt", "d/.ipynb_checkpoints/a.png", "d/__MACOSX/a.jpg")
    touch("elsewhere/b.png", "d/cat/LICENSE")
    shutil.copy(task.strange / "000.png", "d/cat/download")
    Path("d/dog").symlink_to("../elsewhere")
    Path("d/cat/loop").symlink_to("..")
    Path("d/cat/gone.jpg").symlink_to("nowhere")
    assert listed("d") == [
        ("d/cat/2020/a.JPG", "cat"),
        ("d/cat/download", "cat"),
        ("d/cat/gone.jpg", "cat"),
        ("d/dog/b.png", "dog"),
    ]
    assert [path for path, _ in listed("elsewhere/**")] == ["elsewhere/b.png"]


def test_a_root_with_splits_gives_each_command_its_part():
    touch("d/train/a/1.png", "d/val/a/2.png", "d/test/a/3.png")
    archive = shutil.make_archive("packed", "zip", ".", "d")
    for source in ("d", archive):
        for split, number in (("train", "1"), ("val", "2"), ("test", "3")):
            ((path, label),) = listed(source, split)
            assert (Path(path).stem, label) == (number, "a")
            assert listed(f"{source}:{split}", "train") == [(path, label)]
        assert len(listed(source)) == 3
    assert "not split" in run("score", "d/train:test").error


def test_a_class_called_train_is_no_split():
    touch("d/train/1.png", "d/car/2.png")
    assert [label for _, label in listed("d", "train")] == ["car", "train"]


def test_a_path_beats_a_built_in_name_unless_forced(model):
    touch("digits/a.png")
    assert "builtin:digits" in run("score", "digits", "--model", model).err
    assert listed("digits") == [("digits/a.png", None)]
    assert len(listed("builtin:digits")) == 1797


@pytest.mark.parametrize("ending", [b"\n", b"\r\n", b"\r", b" \r\n", b"\0"])
def test_paths_on_standard_input(task, model, ending):
    names = ["a b.png", os.fsdecode(b"caf\xe9.png"), *(["two\nlines.png", "space.png "] if ending == b"\0" else [])]
    for name in names:
        shutil.copy(task.strange / "000.png", name)
    stdin = ending.join(map(os.fsencode, [".", *names]))
    assert [row["path"] for row in ok("score", "-", "--model", model, stdin=stdin).rows] == names


@pytest.mark.parametrize(
    "convert",
    [
        lambda a: a.transpose(0, 3, 1, 2),
        lambda a: a.astype(np.int64),
        lambda a: a.astype(np.float32),
        lambda a: a / 255,
        np.asfortranarray,
    ],
)
def test_arrays_in_their_usual_layouts_and_types(convert):
    images = np.random.default_rng(0).integers(0, 256, (3, 6, 7, 3), dtype=np.uint8)
    images[1] //= 200  # Nearly black, which on its own would pass for the scale 0..1.
    np.savez("a.npz", x_train=convert(images), y_train=np.eye(3)[[2, 0, 1]], x_test=images[:1], y_test=[[1]])
    found = list(open_source("a.npz", "train"))
    np.testing.assert_array_equal([item.open(Decoding()) for item in found], images)
    assert [item.label for item in found] == ["2", "0", "1"]
    assert listed("a.npz:test") == [("a.npz#x_test/0", "1")]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"images": np.array([{}])}, "pickled"),
        ({"images": np.zeros((3, 784))}, "not [images, height, width"),
        ({"images": np.zeros((3, 5, 5)), "labels": [1, 2]}, "each of 3 images"),
        ({"pics": np.zeros((3, 5, 5))}, "has the keys pics"),
    ],
)
def test_unusable_arrays_are_refused(arrays, message):
    np.savez("a.npz", **arrays)
    assert message in run("score", "a.npz").error


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar", "npz", "parquet"])
def test_a_container_that_is_cut_short_is_refused(task, kind):
    path = Path(write_source(kind, task.test))
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    assert path.name in run("score", path).error


def test_a_tar_that_ends_between_two_members_is_refused(task):
    path = Path(write_source("tar", task.test))
    with tarfile.open(path) as archive:
        end = archive.getmembers()[10].offset
    path.write_bytes(path.read_bytes()[:end])
    assert "cut short" in run("score", path).error


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar"])
def test_an_oversized_member_gets_an_error_row(task, model, monkeypatch, kind):
    shutil.copytree(task.test / "red", "d")
    Path("d/huge.png").write_bytes(bytes(100_000))
    monkeypatch.setattr(items, "MAX_FILE_BYTES", 50_000)
    rows = run("score", shutil.make_archive("d", kind, "d"), "--model", model, expect=3).rows
    assert [bool(row["error"]) for row in rows] == [False] * 12 + [True]
    assert "over the limit" in rows[-1]["error"]


def test_tar_members_never_reach_outside_the_archive(task, model):
    with tarfile.open("a.tar", "w") as archive:
        add_to_tar(archive, "../up.png", (task.strange / "000.png").read_bytes())
        for name, target in (("inside.png", "../up.png"), ("outside.png", str(task.strange / "000.png"))):
            link = tarfile.TarInfo(name)
            link.type, link.linkname = tarfile.SYMTYPE, target
            archive.addfile(link)
    rows = run("score", "a.tar", "--model", model, expect=3).rows
    assert [bool(row["error"]) for row in rows] == [False, False, True]
    assert not Path("../up.png").exists()


def test_a_damaged_zip_member_gets_its_own_error_row(task, model):
    with zipfile.ZipFile("a.zip", "w") as archive:
        for name in ("000.png", "001.png"):
            archive.write(task.strange / name, f"folder\\{name}")
    data = bytearray(Path("a.zip").read_bytes())
    data[100] ^= 1
    Path("a.zip").write_bytes(data)
    rows = run("score", "a.zip", "--model", model, expect=3).rows
    assert [(row["path"], bool(row["error"])) for row in rows] == [
        ("a.zip#folder/000.png", True),
        ("a.zip#folder/001.png", False),
    ]


@pytest.mark.parametrize(
    ("encoding", "classes"),
    [("utf-8", ["café", "猫"]), ("cp866", ["кошка", "собака"]), ("cp850", ["Käfer", "Möwe"])],
    ids=["macOS", "Russian Windows", "German Windows"],
)
def test_names_in_a_zip_that_does_not_state_their_encoding(encoding, classes, caplog):
    stand_ins = {letter * len(name.encode(encoding)): name for letter, name in zip("QZ", classes, strict=True)}
    with zipfile.ZipFile("a.zip", "w") as archive:
        for folder in stand_ins:
            archive.writestr(f"{folder}/1.jpg", "content")
    data = Path("a.zip").read_bytes()
    for folder, name in stand_ins.items():  # zipfile itself would set the flag.
        data = data.replace(f"{folder}/".encode(), f"{name}/".encode(encoding))
    Path("a.zip").write_bytes(data)
    assert [(item.label, item.read()) for item in open_source("a.zip")] == [(name, b"content") for name in classes]
    assert (f"which gives {', '.join(classes)}" in caplog.text) == (encoding != "utf-8")


@settings(max_examples=100)
@given(st.data())
def test_a_table_reads_alike_however_it_was_saved(data):
    def choice(options):
        return data.draw(st.sampled_from(options))

    def maybe():
        return data.draw(st.booleans())

    truth = [("img/a 1.jpg", "café"), ("img/b,2.png", "t-shirt; long"), ("img/c.JPG", "007"), ("img/d.jpg", "NA")]
    touch(*(f"data/{path}" for path, _ in truth))
    slash, pad = "\\" if maybe() else "/", " " if maybe() else ""
    rows = [[pad + path.replace("/", slash), label + pad] for path, label in truth]
    if has_header := maybe():
        case = choice([str.lower, str.upper, str.title])
        rows.insert(0, [case(choice(["path", "file name", "photo"])), case(choice(["label", "class"]))])
        if maybe():
            rows = [[*row, "notes" if at == 0 else f"note, {at}"] for at, row in enumerate(rows)]
    if maybe():
        rows = [row[::-1] for row in rows]
    if maybe():
        rows.insert(choice(range(len(rows))) + 1, [""] * choice([0, len(rows[0])]))
    if has_header and maybe():
        rows = [["Labels, spring; final"], [], *rows]
    text = io.StringIO()
    quoting = csv.QUOTE_ALL if maybe() else csv.QUOTE_MINIMAL
    ending = choice(["\n", "\r\n", "\r"])
    csv.writer(text, delimiter=choice([",", ";", "\t"]), quoting=quoting, lineterminator=ending).writerows(rows)
    Path("data/labels.csv").write_bytes(text.getvalue().encode(choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"])))
    assert listed("data/labels.csv") == [(f"data/{path}", label) for path, label in truth]


def test_a_tables_paths_may_start_from_the_working_folder_and_name_a_split():
    touch("img/a.jpg", "img/b.jpg", "tables/t.csv")
    Path("tables/t.csv").write_text(",file,breed,split\n0,img/a.jpg,pug,train\n1,img/b.jpg,lab,test\n")
    assert listed("tables/t.csv", "test") == [("img/b.jpg", "lab")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,label\n1,cat\n", "names no image files"),
        ('path,label\na.jpg,"cat\nb.jpg,dog\n', "quotation mark"),
        ("path,colour,size\na.jpg,red,S\nb.jpg,blue,M\n", "could be in colour, size"),
    ],
)
def test_a_table_that_cannot_be_understood_says_why(text, message):
    Path("t.csv").write_text(text)
    assert message in run("finetune", "--backbone", "resnet18", "--data", "t.csv", expect=2).err


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("label,path\n#2 red,Paris\\a.jpg\n# a comment\nblue,b.jpg", [("Paris/a.jpg", "#2 red"), ("b.jpg", "blue")]),
        ("#1.jpg,red\n#gone.jpg,red\nb.jpg,blue", [("#1.jpg", "red"), ("b.jpg", "blue")]),
        ("Paris, 2019/a.jpg\n", [("Paris, 2019/a.jpg", None)]),
        ("path,label,split\nb.jpg,blue,dev\nParis/a.jpg,red,train", [("b.jpg", "blue")]),
    ],
)
def test_hashes_and_commas_in_a_tables_own_values(text, expected):
    touch("Paris/a.jpg", "b.jpg", "#1.jpg", "Paris, 2019/a.jpg")
    Path("t.txt").write_text(text)
    assert listed("t.txt", "test") == expected


def test_splits_hold_beside_side_files_and_in_parquet():
    with zipfile.ZipFile("a.zip", "w") as archive:
        for name, content in {"train/x.png": "", "train/x.cls": "3", "test/y.png": "", "test/y.cls": "4"}.items():
            archive.writestr(name, content)
    assert listed("a.zip", "test") == [("a.zip#test/y.png", "4")]
    columns = {"image": [b"", b"", b""], "label": [1, 2, -1], "split": ["train", "test", "test"]}
    pyarrow.parquet.write_table(pyarrow.table(columns), "a.parquet")
    assert listed("a.parquet", "test") == [("a.parquet#1", "2"), ("a.parquet#2", "-1")]


def test_an_archives_only_folder_is_a_class_unless_it_is_the_archives_own_name():
    touch("red/a.png")
    assert [listed(shutil.make_archive(name, "zip", ".", "red"))[0][1] for name in ("one", "red")] == ["red", None]


def test_other_arrays_beside_the_images_and_a_single_image():
    np.savez("a.npz", image=np.zeros((16, 16, 3), np.uint8), image_ids=[1])
    assert listed("a.npz") == [("a.npz#image/0", None)]


def test_a_shells_wildcard_may_bring_notes_and_empty_folders(task, model):
    Path("notes.txt").write_text("Retake these.")
    Path("empty").mkdir()
    result = ok("score", "empty", task.strange / "000.png", "notes.txt", "--model", model)
    assert len(result.rows) == 1 and "No images in empty, notes.txt" in result.err
