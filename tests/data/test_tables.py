"""Label tables: their columns, their formats, and the slips in them."""

import logging
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from helpers import run

from rlle.data.labels import EXAMPLE
from rlle.data.listing import listed
from rlle.data.opening import open_source
from rlle.errors import InputError


@pytest.fixture(autouse=True)
def _images(_isolated):
    for name in "abcdef":
        Path(f"{name}.jpg").touch()


@pytest.fixture
def warnings(caplog):
    return lambda: "\n".join(each.getMessage() for each in caplog.records if each.levelno >= logging.WARNING)


def read(source, split="train", known=()):
    return " ".join(f"{Path(item.path).stem}={item.label}" for item in listed(open_source(source, split), known))


def table(header, *rows, encoding="utf-8"):
    """Write one row for each of a.jpg, b.jpg and so on."""
    lines = [f"path,{header}", *(f"{name}.jpg,{row}" for name, row in zip("abcdef", rows, strict=False))]
    Path("t.csv").write_text("\n".join(lines), encoding)
    return "t.csv"


@pytest.mark.parametrize(
    ("title", "train", "test"),
    [
        ("data set", "train", "valid"),
        ("partition", "Train", "Test"),
        ("Usage", "Training", "PublicTest"),
        ("is_valid", "False", "True"),
        ("is_training_image", "1", "0"),
    ],
)
@pytest.mark.parametrize("label", ["label", "breed"])
def test_a_split_column_is_known_by_its_values(title, train, test, label, warnings):
    source = table(f"{label},{title}", f"x,{train}", f"y,{test}", f"y,{train}")
    assert (read(source), read(source, "test"), warnings()) == ("a=x c=y", "b=y", "")


@pytest.mark.parametrize(("title", "values"), [("partition", "0120"), ("is_valid", "1110"), ("train", "1001")])
def test_a_column_that_may_be_a_split_is_named(title, values, warnings):
    assert read(table(f"label,{title}", *(f"x,{value}" for value in values)), "test") == "a=x b=x c=x d=x"
    assert f"column {title} of t.csv is not taken for a split" in warnings()


def test_rows_of_no_split_are_counted_and_named(warnings):
    assert read(table("label,split", "x,train", "x,trian", "x,", "x,", "y,test", "y,Train")) == "a=x f=y"
    assert "trian (1), blank (2)" in warnings()


def test_parquet_has_the_same_splits_and_choice_of_column(warnings):
    columns = {"img": [b""] * 3, "label": [1, 2, 3], "coarse": ["p", "q", "r"], "Partition": ["Train", "Test", None]}
    pyarrow.parquet.write_table(pyarrow.table(columns), "t.parquet")
    assert [item.label for source in ("t.parquet", "t.parquet#coarse") for item in open_source(source, "test")] == [
        "2",
        "q",
    ]
    assert "blank (1)" in warnings()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a.jpg 0\nb.jpg 1\n", "a=0 b=1"),
        ("a.jpg  golden retriever\nmy b.jpg pug\n", "a=golden retriever my b=pug"),
        ("a.jpg Boeing 707\nb.jpg 737 800 max\n", "a=Boeing 707 b=737 800 max"),
        ('image label\n"my b.jpg" "big cat"\na.jpg dog\n', "my b=big cat a=dog"),
        ("cat a.jpg\ndog b.jpg\n", "a=cat b=dog"),
        ("a.jpg n01 0 3 40 60\nb.jpg n02 5 5 50 50\n", "a=n01 b=n02"),
        ("a cat\nb dog\n", "a=cat b=dog"),
        ("my b.jpg\na.jpg\n", "my b=None a=None"),
        ("a.jpg,cat,train\nb.jpg,dog,test\n", "a=cat"),
    ],
)
def test_lists_without_commas_or_headers(text, expected):
    Path("my b.jpg").touch()
    Path("list.txt").write_text(text)
    assert read("list.txt") == expected
    assert all(Path(item.path).exists() for item in open_source("list.txt"))


def test_bare_ids_find_their_images_and_missing_ones_stay():
    for name in ("0.png", "1.png", "2.jpg"):
        for folder in ("d/images", "d/masks"):
            Path(folder).mkdir(exist_ok=True, parents=True)
            Path(folder, name).touch()
    Path("d/t.csv").write_text(",number,kind\n0,9,1\n1,2,0\n2,0,1\n3,1,1\n")
    found = [(item.path, item.label) for item in open_source("d/t.csv")]
    assert found == [("d/images/9", "1"), ("d/images/2.jpg", "0"), ("d/images/0.png", "1"), ("d/images/1.png", "1")]


def test_titles_and_totals_around_bare_ids_are_no_images(warnings):
    Path("t.csv").write_text("Files,Findings\ncode,grade\na,0\nb,1\nTotal,1\n")
    assert read("t.csv") == "a=0 b=1" and "line 5" in warnings()


def test_a_list_of_labels_gives_a_class_only_if_it_has_one():
    Path("t.jsonl").write_text('{"file": "a.jpg", "labels": ["x"]}\n{"file": "b.jpg", "labels": ["x", "y"]}')
    assert read("t.jsonl") == "a=x"


def test_the_file_that_the_review_page_saves(warnings):
    with zipfile.ZipFile("z.zip", "w") as archive:
        archive.writestr("in/1.jpg", "content")
    rows = ['"a.jpg","unknown"', '"z.zip#in/1.jpg","\'-5, ""cold"""', '"b.jpg","photos"']
    Path("labels.csv").write_bytes("\r\n".join(["\ufeffpath,label", *rows, ""]).encode())
    items = listed(open_source("labels.csv", "train"), with_examples=True)
    assert [item.label for item in items] == [EXAMPLE, '-5, "cold"', "photos"]
    assert items[1].read() == b"content" and not warnings()
    assert read(table("label", "photos")) == "a=photos"


def test_one_hot_columns(warnings):
    rows = ("1.0,0.0,0.0", "0.0,1.0,0.0", "1.0,1.0,0.0", "0.0,1.0,0.0")
    assert read(table("MEL,NV,UNK", *rows)) == "a=MEL b=NV d=NV" and "MEL + NV (1)" in warnings()
    assert read(table("x,y,site", "1.000e+00,0.000e+00,arm", "0,1,arm")) == "a=x b=y" and "t.csv#site" in warnings()
    assert read(table("label,is_dog", "1,0", "0,1")) == "a=1 b=0"
    assert read(table("smiles,glasses", "1,1", "0,1", "0,0")) == "a=None b=None c=None"
    assert "'t.csv#smiles'" in warnings()


def test_a_column_can_be_chosen():
    source = table("dx,sex,split", "mel,f,train", "nv,m,test")
    assert (read(f"{source}#dx"), read(f"{source}#Sex:test")) == ("a=mel", "b=m")
    assert "only dx, sex" in run("score", "t.csv#age").error
    assert "has no table" in run("score", "a.jpg#age").error
    assert "already uses" in run("score", "t.csv#dx:test", "-o", "t.csv").error


def write_book(**sheets):
    book = pytest.importorskip("openpyxl").Workbook()
    book.active.append(["Notes", "Retake the dark ones"])
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    return book


def test_a_workbook_with_a_title_numbers_and_merged_labels():
    rows = [["Spring"], [], ["file", "class"], ["a.jpg", 7], ["b.jpg", "007"], ["c.jpg", None], ["d.jpg", 2.5]]
    book = write_book(labels=rows, old=[["a.jpg", "x"]])
    book["labels"].merge_cells("B5:B6")
    book["old"].sheet_state = "hidden"
    book.save("t.xlsx")
    assert read("t.xlsx") == "a=7 b=007 c=007 d=2.5"
    Path("t.xlsx").write_bytes(Path("t.xlsx").read_bytes()[:500])
    assert "Can't read the spreadsheet" in run("score", "t.xlsx").error


def test_an_opendocument_sheet():
    def row(*texts):
        cells = (f'<table:table-cell office:value-type="string"><text:p>{t}</text:p></table:table-cell>' for t in texts)
        return f"<table:table-row>{''.join(cells)}</table:table-row>"

    rows = row("file", "class") + row("a.jpg", "cat") + row("b.jpg", "dog")
    with zipfile.ZipFile("t.ods", "w") as book:
        book.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        book.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        book.writestr("content.xml", f'<table:table table:name="labels">{rows}</table:table>')
    assert read("t.ods") == "a=cat b=dog"


def test_sheets_are_splits_or_a_choice():
    write_book(Train=[["a.jpg", "x"]], Test=[["b.jpg", "y"]]).save("t.xlsx")
    assert (read("t.xlsx"), read("t.xlsx", "test"), read("t.xlsx", None)) == ("a=x", "b=y", "a=x b=y")
    write_book(first=[["a.jpg", "x"]], second=[["a.jpg", "y"]]).save("t.xlsx")
    with pytest.raises(InputError, match="sheets first, second"):
        read("t.xlsx")
    assert read("t.xlsx#second") == "a=y"


@pytest.mark.parametrize("word", ["NA", "#N/A", "nan", "-1", "NULL", "#REF!", "?"])
def test_a_missing_value_is_named_and_not_learnt(word, warnings):
    source = table("label", "cat", word, "dog", word)
    assert read(source, known=[word]) == f"a=cat b={word} c=dog d={word}" and not warnings()
    assert read(source) == "a=cat c=dog" and f"{word} (2)" in warnings()


@pytest.mark.parametrize("labels", ["EU NA APAC", "1 -1", "scratch none", "A a"])
def test_a_class_that_only_looks_like_a_slip_is_kept_and_named(labels, warnings):
    assert [item.label for item in listed(open_source(table("label", *labels.split())))] == labels.split()
    assert labels.split()[1] in warnings()


@pytest.mark.parametrize(
    "cell", ["cat|dog", "cat; dog", '"cat,dog"', """"['cat', 'dog']\"""", '"{""choices"": [""cat"", ""dog""]}"']
)
def test_several_labels_in_a_cell_are_refused_unless_the_source_is_exact(cell):
    source = table("label", "cat", "dog", cell)
    with pytest.raises(InputError, match="several labels in one cell"):
        read(source)
    assert len({item.label for item in listed(open_source(f"{source}:exact"))}) == 3


@pytest.mark.parametrize("labels", [["pet|cat", "pet|dog", "pet"], ['"tabby, tabby cat"', "tabby", "dog"]])
def test_a_hierarchy_or_a_list_of_synonyms_is_one_label(labels):
    assert [item.label for item in listed(open_source(table("label", *labels)))] == [each.strip('"') for each in labels]


def test_a_folder_may_be_called_like_a_missing_value(warnings):
    for name in ("d/nan", "d/pita"):
        Path(name).mkdir(parents=True)
        shutil.copy("a.jpg", name)
    assert (read("d"), warnings()) == ("a=nan a=pita", "")


def test_spellings_of_one_label_are_joined(warnings):
    source = table("label", "Hat", "hat", "hat", "3", "3.0", "shoe")
    assert read(source) == "a=hat b=hat c=hat d=3 e=3 f=shoe" and "Hat as hat (1)" in warnings()
    assert read(table("label", "3.0", "3.0", "3", "cat.", "cat", "cat")) == "a=3.0 b=3.0 c=3.0 d=cat e=cat f=cat"
    source = table("label", "Hat", "hat")
    assert read(source, known=["Hat"]).startswith("a=Hat b=Hat")
    assert read(source, known=["Hat", "hat"]).startswith("a=Hat b=hat")


def test_a_model_that_learnt_cifars_misspelling_still_knows_the_class():
    assert read(table("label", "crab", "cup"), known=["cra", "cup"]) == "a=cra b=cup"


@pytest.mark.parametrize("header", [True, False])
def test_a_row_with_surplus_cells_brings_no_class_of_its_own(header, warnings):
    Path("t.csv").write_text(
        "path,label\n" * header + "a.jpg,cat\nb.jpg,shirt, long\nc.jpg,dog\nd.jpg,dog,blurred\ne.jpg,cat"
    )
    assert read("t.csv") == "a=cat c=dog d=dog e=cat"
    assert f"line {2 + header}, {4 + header}." in warnings()


def test_invisible_characters_around_a_label_are_dropped():
    padded = table("label", "cat\0", "\u200bdog", *["a label that makes the text long enough to be one"] * 4)
    assert read(padded).startswith("a=cat b=dog c=")


def test_measurements_are_no_classes(warnings):
    source = table("size_bytes", "48213", "51877", "50120")
    assert read(source) == "a=None b=None c=None" and "size_bytes of t.csv looks like measurements" in warnings()
    assert read(f"{source}#size_bytes") == "a=48213 b=51877 c=50120"


def test_a_guessed_encoding_is_named(warnings):
    assert (read(table("label", "платье", "café")), warnings()) == ("a=платье b=café", "")
    assert read(table("label", "платье", "юбка", encoding="cp1251")) == "a=платье b=юбка"
    assert "Reading t.csv as Windows-1251, which gives платье, юбка." in warnings() and "UTF-8" in warnings()


def test_a_thousand_unreadable_images_make_one_warning(task, model):
    shutil.copytree(task.test, "d")
    for number in range(1000):
        Path(f"d/red/empty{number:03}.png").touch()
    Path("d/red/text.png").write_text("no picture")
    commands = [("score", "d"), ("evaluate", "--data", "d"), ("drift", "d")]
    for command in (*((*each, "--model", model) for each in commands), (*task.without_data, "--data", "d")):
        result = run(*command, expect=3)
        (line,) = [line for line in result.err.splitlines() if "the file is empty" in line]
        assert "1,000 files, such as d/red/empty000.png" in line and "d/red/text.png: not an image" in result.err
        named = [row for row in result.rows if row["error"]] if command[0] == "score" else result.json["unreadable"]
        assert len(named) == 1001


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limit on address space")
def test_memory_follows_the_inputs_real_size():
    """With 700 MB to spare: a short table, and a 1-bit scan that would take 1.2 GB in RGB."""
    script = """
import resource
from PIL import Image
from rlle.data.images.pixels import Decoding
from rlle.data.opening import open_source
from rlle.errors import UnreadableImageError

def spare(megabytes):
    used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + (megabytes << 20), resource.getrlimit(resource.RLIMIT_AS)[1]))

Image.new("1", (17000, 17000), 1).save("a.jpg", "PNG")
spare(700)
scan, _ = open_source("t.csv")
print(scan.open(Decoding(448)).getpixel((0, 0)))
spare(20)
try:
    scan.open(Decoding(448))
except UnreadableImageError as error:
    print(error)
"""
    table("label", "x", "y")
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert done.stdout == "(255, 255, 255)\ntoo large for the free memory: 17000 x 17000\n", done.stderr
