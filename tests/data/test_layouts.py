"""Data sets as Kaggle, Roboflow, Hugging Face and others publish them."""

import io
import json
import shutil
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from helpers import ok, run

from rlle.data.listing import listed
from rlle.data.opening import open_source, open_sources
from rlle.errors import InputError


def write(files):
    """A name without text is an empty file."""
    for name, text in (files if isinstance(files, dict) else dict.fromkeys(files.split(), "")).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def read(source, split="train"):
    """Return `stem=label` for each image."""
    return " ".join(
        f"{Path(item.path.split('#')[-1]).stem}={item.label}" for item in listed(open_source(source, split))
    )


@pytest.fixture(params=["folder", "zip", "gztar"])
def published(request):
    """Name the folder `d`, or an archive of it."""
    return lambda: "d" if request.param == "folder" else shutil.make_archive("packed", request.param, "d")


def write_shard(path, labels, **columns):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    images = [f"{path} {row}".encode() for row in range(len(labels))]
    pyarrow.parquet.write_table(pyarrow.table({"image": images, "label": labels, **columns}), path)


def write_tar(path, members, mode="w"):
    with tarfile.open(path, mode) as archive:
        for name, text in members.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(text)
            archive.addfile(entry, io.BytesIO(text.encode()))


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("training_set", "test_set"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("train", "eval"),
        ("train", "holdout"),
        ("trainval", "test"),
        ("TrainData", "TestData"),
        ("trainset", "valset"),
        ("train2017", "val2017"),
        ("xray/train", "xray/test"),
        ("train/images", "Testing/images"),
    ],
)
def test_folders_that_are_splits(published, train, test):
    write(f"d/{train}/cat/1.jpg d/{train}/dog/2.jpg d/{test}/cat/3.jpg")
    source = published()
    assert (read(source), read(source, "test"), read(source, "val")) == ("1=cat 2=dog", "3=cat", "3=cat")
    assert len(list(open_source(source))) == 3


def test_folders_that_are_no_splits():
    write("d/bullet_train/1.jpg d/test_tube/2.jpg e/valid/1.jpg e/invalid/2.jpg f/photos/1.jpg g/cat/2020/1.jpg")
    assert (read("e"), read("g")) == ("2=invalid 1=valid", "1=cat")
    assert [item.label for item in listed(open_source("f", "test"), ["photos", "scans"])] == ["photos"]
    write("d/bus/3.jpg")
    assert read("d") == "1=bullet_train 3=bus 2=test_tube"


def test_splits_inside_each_class(published):
    write("d/cat/train/1.jpg d/cat/test/2.jpg d/dog/train/3.jpg d/dog/test/4.jpg")
    assert (read(published()), read(published(), "test")) == ("1=cat 3=dog", "2=cat 4=dog")


@pytest.mark.parametrize(
    ("classes", "is_refused"),
    [
        ("ham_images_part_1 ham_images_part_2", True),
        ("images annotations", True),
        ("train unlabeled", True),
        ("training_photos test_scans", True),
        ("real_images fake_images", False),
        ("class_1 class_2", False),
        ("train bus", False),
    ],
)
def test_classes_that_only_say_where_files_are_kept_are_refused_unless_exact(classes, is_refused):
    write(" ".join(f"d/{name}/1.jpg" for name in classes.split()))
    if is_refused:
        with pytest.raises(InputError, match=r"look like splits.*write 'd:exact'"):
            read("d")
    assert read("d:exact" if is_refused else "d") == " ".join(f"1={name}" for name in sorted(classes.split()))


def test_the_plain_split_beats_its_variants_and_equals_are_ambiguous():
    write("d/train/a/1.jpg d/train_old/a/2.jpg d/test/a/3.jpg d/test_old/a/4.jpg")
    assert read("d") == "1=a"
    write("e/train_rgb/a/1.jpg e/train_ir/a/2.jpg e/test_rgb/a/3.jpg e/test_ir/a/4.jpg")
    with pytest.raises(InputError, match="could be train_ir, train_rgb"):
        read("e")


@pytest.mark.parametrize("pattern", ["d/*", "d/*/*", "d/*/*/*.jpg", "d/**/*.jpg"])
def test_a_glob_keeps_the_splits_apart(pattern):
    write("d/train/cat/1.jpg d/train/dog/2.jpg d/test/cat/3.jpg")
    assert (read(pattern), read(pattern, "test"), read(f"{pattern}:test")) == ("1=cat 2=dog", "3=cat", "3=cat")


@pytest.mark.parametrize("source", ["d", "d/data", "d/data/*.parquet", "d/**/*.parquet"])
def test_shards_are_split_by_their_names(source):
    for name in ("train-00000-of-00002-5fe1", "train-00001-of-00002-ab09", "test-00000-of-00001-77cd"):
        write_shard(f"d/data/{name}.parquet", [name[:10]])
    write("d/README.md d/teaser.png")
    for split, expected in (("train", ["train-0000"] * 2), ("test", ["test-00000"])):
        assert [item.label for item in open_source(source, split)] == expected
    assert len(list(open_source(source))) == 3


@pytest.mark.parametrize(
    ("title", "train", "test"), [("split", "train", "test"), ("phase", "train", "val"), ("is_valid", False, True)]
)
def test_a_split_column_holds_across_shards_that_have_one_value_each(title, train, test):
    for number, values in enumerate([[train, train], [train, test], [test]]):
        write_shard(f"d/{number}.parquet", [f"{number}{row}" for row in range(len(values))], **{title: values})
    found = [[item.label for item in open_source("d", split)] for split in ("train", "test")]
    assert found == [["00", "01", "10"], ["11", "20"]]


def test_shards_with_one_fault_make_one_warning(caplog):
    for number in range(30):
        write_shard(f"d/{number:02}.parquet", ["a"] * 3, split=["train", "test", "trian"])
    assert len(list(open_source("d", "train"))) == 30
    (warning,) = caplog.messages
    assert "d/00.parquet" in warning and "trian (1)" in warning and "29 more: d/01.parquet" in warning


def test_several_sets_of_shards_are_ambiguous():
    write_shard("d/cropped/train.parquet", ["a"])
    write_shard("d/full/train.parquet", ["a"])
    with pytest.raises(InputError, match=r"'d/cropped/\*.parquet', 'd/full/\*.parquet'"):
        read("d")


def test_kaggles_table_labels_the_training_folder_only(published):
    write("d/train_images/1.jpg d/train_images/2.jpg d/test_images/1.jpg d/test_images/2.jpg")
    write({"d/train.csv": "id_code,diagnosis\n1,4\n2,0\n", "d/sample_submission.csv": "id_code,diagnosis\n1,0\n2,0\n"})
    source = published()
    assert (read(source), read(source, "test")) == ("1=4 2=0", "1=None 2=None")
    assert all("train_images" in item.path for item in open_source(source, "train"))
    assert [item.path for item in open_source("d/train.csv")] == ["d/train_images/1.jpg", "d/train_images/2.jpg"]


def test_a_table_that_could_be_of_either_split_labels_neither(caplog):
    write("d/train/1.jpg d/train/2.jpg d/test/1.jpg d/test/2.jpg")
    write({"d/labels.csv": "image,label\n1.jpg,cat\n2.jpg,dog\n"})
    assert read("d", "test") == "1=None 2=None"
    assert "could be d/test/1.jpg, d/train/1.jpg" in caplog.text


def test_tables_split_one_folder_of_images(published):
    write("d/images/a.jpg d/images/b.jpg d/images/c.jpg")
    write({"d/train.csv": "image,label\na,cat\nb,dog\n", "d/test.csv": "image,label\nc,dog\n"})
    source = published()
    assert (read(source), read(source, "test"), read(f"{source}:test")) == ("a=cat b=dog", "c=dog", "c=dog")


def test_lists_split_folders_of_classes(published):
    write("d/images/pie/1.jpg d/images/pie/2.jpg d/images/soup/3.jpg d/images/soup/4.jpg")
    write({"d/meta/train.txt": "pie/1\nsoup/3\n", "d/meta/test.txt": "pie/2\nsoup/4\n", "d/meta/classes.txt": "pie\n"})
    source = published()
    assert (read(source), read(source, "test")) == ("1=pie 3=soup", "2=pie 4=soup")
    assert [item.path for item in open_source("d/meta/test.txt")] == ["d/images/pie/2.jpg", "d/images/soup/4.jpg"]


def test_a_table_of_all_images_does_not_undo_the_lists_of_splits(published, caplog):
    write("d/images/1.jpg d/images/2.jpg d/images/3.jpg d/images/4.jpg")
    write({"d/labels.csv": "id,label\n1,a\n2,b\n3,a\n4,b\n", "d/trainval.txt": "1\n2\n"})
    write({"d/train.txt": "1\n", "d/val.txt": "2\n", "d/test.txt": "3\n"})
    source = published()
    assert [read(source, split) for split in ("train", "val", "test")] == ["1=a", "2=b", "3=a"]
    assert "no table puts in a split" in caplog.text and "4.jpg" in caplog.text


def test_roboflows_one_hot_tables(published):
    write("d/train/1.jpg d/train/2.jpg d/train/3.jpg d/valid/1.jpg d/valid/2.jpg d/README.roboflow.txt")
    header = "filename, Unlabeled, cat, target\n"
    write({"d/train/_classes.csv": header + "1.jpg, 0, 1, 0\n2.jpg, 0, 0, 1\n3.jpg, 1, 0, 0\n"})
    write({"d/valid/_classes.csv": header + "1.jpg, 0, 0, 1\n2.jpg, 0, 1, 0\n"})
    source = published()
    assert (read(source), read(source, "val")) == ("1=cat 2=target", "1=target 2=cat")


def test_tiny_imagenets_validation_list(published, caplog):
    write("d/train/n01/images/n01_0.JPEG d/train/n02/images/n02_0.JPEG d/val/images/v_0.JPEG d/val/images/v_1.JPEG")
    write({"d/val/val_annotations.txt": "v_0.JPEG\tn02\t0\t32\t44\t62\nv_1.JPEG\tn01\t52\t55\t57\t59\n"})
    write({"d/wnids.txt": "n01\nn02\n", "d/words.txt": "n01\tfish, goldfish\nn02\tfrog\n"})
    assert read(published(), "val") == read("d/val/val_annotations.txt") == read("d/val") == "v_0=n02 v_1=n01"
    assert read(published()) == "n01_0=n01 n02_0=n02" and "WARNING" not in caplog.text


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_hugging_faces_metadata_file(published, suffix, caplog):
    write("d/a.jpg d/b.jpg d/forgotten.jpg")
    rows = [
        {"file_name": name, "label": at, "patient": f"p{at}"} for at, name in enumerate(["a.jpg", "b.jpg", "x.jpg"])
    ]
    if suffix == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "d/metadata.parquet")
    else:
        text = "file_name,label,patient\na.jpg,0,p0\nb.jpg,1,p1\nx.jpg,2,p2\n"
        write({f"d/metadata.{suffix}": text if suffix == "csv" else "\n".join(map(json.dumps, rows))})
    source = published()
    assert read(source) == "a=0 b=1"
    assert "forgotten.jpg" in caplog.text and "missing: " in caplog.text
    assert [item.columns["patient"] for item in listed(open_source(source, "train"))] == ["p0", "p1"]
    assert read(f"{source}#patient") == "a=p0 b=p1"


@pytest.mark.parametrize(
    ("header", "labels", "expected", "warning"),
    [
        ("label", "cat cat dog dog", "cat cat dog dog", None),
        ("label", "0 0 1 1", "cat cat dog dog", None),
        ("photographer", "x y x y", "cat cat dog dog", None),
        ("label", "cat dog dog dog", "cat cat dog dog", "The subfolders give the labels"),
        ("label", "manx rex pug pug", "cat cat dog dog", "The subfolders give the labels"),
        ("label", "ok bad ok bad", "ok bad ok bad", "are no classes"),
    ],
)
def test_subfolders_are_the_classes_unless_a_label_column_cuts_across_them(caplog, header, labels, expected, warning):
    write(paths := "d/cat/1.jpg d/cat/2.jpg d/dog/3.jpg d/dog/4.jpg")
    rows = (f"{path[2:]},{label}\n" for path, label in zip(paths.split(), labels.split(), strict=True))
    write({"d/table.csv": f"path,{header}\n" + "".join(rows)})
    assert [item.label for item in open_source("d", "train")] == expected.split()
    assert warning in caplog.text if warning else not caplog.text


def test_a_few_reviewed_images_and_predictions_are_not_the_folders_labels(caplog):
    write("d/1.jpg d/2.jpg d/3.jpg")
    write({"d/scores.csv": "path,label,epistemic\n1.jpg,a,0\n2.jpg,b,0\n3.jpg,b,0\n", "d/labels.csv": "1.jpg,a\n"})
    assert read("d") == "1=None 2=None 3=None" and "names only 1 of the 3 images" in caplog.text


def test_a_folders_table_without_one_clear_label_gives_none(caplog):
    write("d/1.jpg d/2.jpg e/1.jpg e/2.jpg")
    write({"d/metadata.csv": "file_name,text\n1.jpg,a cat on a mat\n2.jpg,a dog in fog\n"})
    write({"e/metadata.csv": "file_name,colour,kind\n1.jpg,red,cat\n2.jpg,tan,dog\n"})
    assert read("d") == read("e") == "1=None 2=None" and "could be in colour, kind" in caplog.text
    assert "among colour, kind, as in 'e#colour'" in run("finetune", "--backbone", "resnet18", "--data", "e").error


def test_tables_that_disagree_are_ambiguous():
    write({"d/1.jpg": "", "d/2.jpg": "", "d/old.csv": "1.jpg,a\n2.jpg,b\n", "d/new.csv": "1.jpg,b\n2.jpg,b\n"})
    with pytest.raises(InputError, match=r"d/new\.csv, d/old\.csv, which disagree"):
        read("d")
    assert len(list(open_source("d"))) == 2


@pytest.mark.parametrize(
    ("form", "pattern"),
    [("{0}_{1}", "{label}_*"), ("{0}.{1}", "{label}.*"), ("{1}_{0}", "*_{label}"), ("{0}{1}", "{label}[0-9]*")],
)
def test_the_refusal_of_a_flat_folder_shows_how_to_take_labels_from_the_names(form, pattern):
    truth = {f"d/{form.format(name, n)}.jpg": name for name in ("crazing", "rolled_in") for n in (1, 12, 305)}
    write(" ".join(truth))
    assert f"'d/{pattern}.jpg'" in run("finetune", "--backbone", "resnet18", "--data", "d").error
    assert {item.path: item.label for item in open_source(f"d/{pattern}.jpg")} == truth


def test_a_model_that_took_labels_from_names_can_be_taught(task):
    Path("d").mkdir()
    for file in task.test.glob("*/*.png"):
        shutil.copy(file, f"d/{file.parent.name}_{file.name}")
    trained = ok(*task.without_data, "--data", "d/{label}_*.png", "--head-steps", 5)
    assert trained.json["model"]["classes"] == ["blue", "green", "red"]
    line = "note: d/{label}_*.png: 36 images of 3 classes (blue, green, red); no split; labels from the names."
    assert trained.err.splitlines()[0] == line and trained.err.count("labels from") == 1
    assert "Going on without" not in ok("teach", "--unknown", task.strange).err


def test_each_command_says_once_how_it_understood_the_source(task, model):
    shutil.copytree(task.test, "d/seg_test")
    shutil.copytree(task.test, "d/seg_train")
    for command, split in (("evaluate", "test"), ("calibrate", "test"), ("teach", "train")):
        err = ok(command, "--data", "d", "--model", model, "-o", command).err
        line = f"note: d: 36 images of 3 classes (blue, green, red); the split seg_{split}; labels from the folders' "
        line += "names."
        assert err.splitlines()[0] == line and err.count(f"seg_{split}") == 1
    assert "labels from" not in ok("score", "d/seg_test/red", "--model", model).err


def test_repeated_sources_are_merged():
    write("a/cat/1.jpg b/dog/2.jpg")
    assert [item.label for item in listed(open_sources(["a", "b"], "train"))] == ["cat", "dog"]


def test_an_image_without_a_side_file_keeps_its_folders_label():
    with zipfile.ZipFile("a.zip", "w") as archive:
        for name in ("cat/a.jpg", "cat/a.json", "dog/c.jpg", "part/d.jpg", "part/d.json", "part/e.jpg"):
            archive.writestr(name, '{"label": "cat"}')
        for name in ("part/f.jpg", "part/f.json"):
            archive.writestr(name, '{"label": "dog"}')
    assert [item.label for item in open_source("a.zip")] == ["cat", "dog", "cat", None, "dog"]


def test_a_webdataset_sample_is_one_image_and_braces_expand():
    write_tar("shard-000.tar", {"s0.jpg": "", "s0.seg.png": "", "s0.output.cls": "3"})
    write_tar("shard-001.tar", {"cat.1.jpg": "", "cat.1.cls": "4", "cat.2.jpg": "", "cat.2.cls": "5"})
    write_tar("shard-002.tar", {"s9.jpg": "", "s9.cls": "9"})
    found = [(item.path, item.label) for item in open_source("shard-{000..001}.tar")]
    assert found == [("shard-000.tar#s0.jpg", "3"), ("shard-001.tar#cat.1.jpg", "4"), ("shard-001.tar#cat.2.jpg", "5")]
    with pytest.raises(InputError, match=r"shard-003\.tar is missing"):
        open_source("shard-{000..003}.tar")
    assert "already uses" in run("score", "shard-{000..001}.tar", "-o", "shard-001.tar").error


def test_a_table_among_a_shells_matches_names_no_image_twice():
    write("d/a.jpg d/sub/z.jpg other/b.jpg")
    write(dict.fromkeys(["d/labels.csv", "d/more.csv"], "a.jpg,cat\nsub/z.jpg,dog\n../other/b.jpg,dog\n"))
    found = [Path(item.path).name for item in open_sources(sorted(Path("d").iterdir()))]
    assert found == ["a.jpg", "b.jpg", "z.jpg"]


@pytest.mark.parametrize("suffix", ["parquet", "zip", "tar.gz", "npz"])
def test_more_shards_than_a_process_may_hold_open(suffix):
    resource = pytest.importorskip("resource")
    for number in range(294):
        name = f"train-{number:05}.{suffix}"
        if suffix == "parquet":
            write_shard(name, ["a"])
        elif suffix == "zip":
            with zipfile.ZipFile(name, "w") as archive:
                archive.writestr("1.jpg", name)
        elif suffix == "npz":
            np.savez(name, images=np.full((1, 4, 4), number, np.uint16))
        else:
            write_tar(name, {"1.jpg": name}, "w:gz")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        digests = {item.digest() for item in list(open_source(".", "train"))}
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert len(digests) == 294


@pytest.mark.parametrize(("values", "labels"), [([1, -1], ["1", "-1"]), ([0, 2, -1], ["0", "2"])])
def test_the_integer_label_minus_one_is_read_from_parquet_as_from_a_table(values, labels):
    write_shard("d.parquet", values)
    assert [item.label for item in listed(open_source("d.parquet"))] == labels
