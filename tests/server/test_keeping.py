import errno
import hashlib
import logging
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from helpers import encode, ok, run
from PIL import Image

import rlle
from rlle.data.images.decoding import suffix_of
from rlle.data.images.formats import IMAGE_SUFFIXES
from rlle.data.items import FileItem
from rlle.data.kept import without_doubtful


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


def named(paths):
    return {hashlib.sha256(path.read_bytes()).hexdigest()[:32] + ".png": path.read_bytes() for path in paths}


def test_the_unknowns_are_saved_once_as_they_were_sent_under_names_of_their_content(serve, model, files):
    unknown = [Path(row["path"]) for row in ok("score", *files, "--model", model).rows if row["verdict"] == "unknown"]
    assert 0 < len(unknown) < len(files)
    with serve(keep="in/box") as client:
        client.post(files=[("files", ("../../escape.sh", path.read_bytes())) for path in files])
        client.post(b"junk")
        client.form(unknown)
        assert client.get("/info").json()["keep"]["images"] == len(unknown)
        for outcome in ("saved", "repeat"):
            assert client.metric("rlle_kept_images_total", outcome=outcome) == len(unknown)
    assert contents("in/box") == named(unknown)
    assert {path.name for path in Path().rglob("*") if "doubtful" not in path.parts} == {"in", "box", *named(unknown)}


@pytest.mark.parametrize(("false_alarm", "highest"), [(0.05, 0.25), (0.2, 0.4)])
def test_the_doubtful_folder_has_the_nearly_unknown_and_no_confident_image(serve, files, false_alarm, highest):
    with serve(keep="inbox", false_alarm=false_alarm) as client:
        rows = client.form(files).json()
    doubtful = [Path(row["path"]) for row in rows if false_alarm < row["p_value"] <= highest]
    assert doubtful
    assert contents("inbox/doubtful") == named(doubtful)


def test_the_doubtful_folder_is_bounded_and_is_reviewed_but_not_taught_as_unknown(serve, model, files):
    with serve(keep="inbox", keep_limit=10) as client:
        client.form(files)
        assert client.get("/info").json()["keep"]["doubtful"] == {"images": 2, "limit": 2}
    assert len(contents("inbox/doubtful")) == 2
    assert sum("doubtful" in row.path for row in rlle.review("inbox", model=model)) == 2
    assert rlle.teach(unknown="inbox", model=model, output="next")["taught"]["unknown"] == 10


def test_doubtful_pages_and_members_of_an_archive_are_left_out_unless_their_folder_is_named():
    name = "0" * 32
    doubtful = [FileItem(path, None) for path in (f"a/doubtful/{name}.tif#1", f"a.zip#doubtful/{name}.png")]
    others = [FileItem(path, None) for path in (f"a/{name}.png", "a/doubtful/mine.png")]
    assert without_doubtful(doubtful + others, "a") == others
    assert without_doubtful(doubtful, "doubtful/of/a") == []
    assert without_doubtful(doubtful, "a/doubtful") == doubtful


def test_a_tiff_is_kept_once_for_all_its_pages(serve, files):
    first, *others = map(Image.open, files)
    with serve(keep="inbox") as client:
        client.post(encode(first, "TIFF", save_all=True, append_images=others))
        assert client.metric("rlle_kept_images_total", outcome="repeat") == 0
    assert [path.suffix[:4] for path in Path("inbox").rglob("*")] == [".tif"]


def test_nothing_is_saved_by_default(serve, files, caplog):
    with caplog.at_level(logging.WARNING, "rlle"), serve(keep_limit=5) as client:
        client.form(files)
        assert client.get("/info").json()["keep"] is None
    assert not list(Path().iterdir())
    assert caplog.messages == ["Ignoring --keep-limit, which has no effect without --keep."]


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF", "PPM", "JPEG2000"])
def test_each_format_gets_a_suffix_that_review_finds(kind):
    suffix = suffix_of(encode(Image.new("RGB", (40, 40)), kind))
    assert suffix in IMAGE_SUFFIXES
    assert Image.registered_extensions()[suffix] == kind


def test_the_limit_holds_across_clients_and_restarts_until_files_are_moved_out(serve, files, caplog):
    strange = files[-12:]
    with caplog.at_level(logging.WARNING, "rlle"), serve(keep="inbox", keep_limit=3) as client:
        Path("inbox/notes.txt").write_text("Not counted, and not touched.")
        with ThreadPoolExecutor(6) as pool:
            assert all(answer.ok for answer in pool.map(lambda path: client.form([path]), strange[:-1]))
    first = contents("inbox")
    assert len(first) == 4
    assert caplog.messages == ["inbox holds the 3 images of --keep-limit. No more are kept until some are moved out."]
    with serve(keep="inbox", keep_limit=3) as client:
        client.form(strange[-1:])
        assert contents("inbox") == first
        assert client.metric("rlle_kept_images_total", outcome="full") == 1
        assert "--keep-limit" in client.get("/info").json()["keep"]["error"]
        shutil.move("inbox", "reviewed")
        assert client.get("/info").json()["keep"]["error"] is None
        client.form(strange[-1:])
        assert contents("inbox") == named(strange[-1:])


def test_a_full_disk_fails_no_request_and_leaves_no_part_of_a_file(serve, files, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with serve(keep="inbox") as client:
        monkeypatch.setattr("os.fsync", full)
        assert client.form(files[-1:]).json()[0]["verdict"] == "unknown"
        assert client.get("/info").json()["keep"]["error"] == "Can't keep images in inbox: No space left on device."
        assert client.metric("rlle_kept_images_total", outcome="failed") == 1
    assert not contents("inbox")


def test_a_folder_that_cannot_be_written_is_refused_at_the_start(model, no_work):
    Path("file").touch()
    assert "in file: it is a file" in run("serve", "--model", model, "--port", 0, "--keep", "file").error
    assert "Can't keep images in file/a" in run("serve", "--model", model, "--port", 0, "--keep", "file/a").error
