"""`review`: which images it picks, and what their cards say."""

import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from bs4 import BeautifulSoup
from helpers import COLOURS, ok, picture, run, strange_picture, table_of, write_classes
from PIL import Image, ImageEnhance

import rlle
from rlle.checkpoints.storage import load_checkpoint
from rlle.checkpoints.table import Role
from rlle.data.items import FileItem
from rlle.errors import UnreadableImageError


def page_of(path="review.html"):
    return BeautifulSoup(Path(path).read_text(), "html.parser")


def cards_of(path="review.html"):
    return page_of(path).find_all("article")


def whys():
    return [card.select_one(".why")["data-why"] for card in cards_of()]


def doubted(rows):
    """Without the strays, of which even clean data may have a few."""
    return [row for row, why in zip(rows, whys(), strict=True) if why == "doubted"]


def tally():
    """The number of images, and the counts that account for them."""
    total, _, parts = page_of().select_one("#tally").text.partition(".")[0].partition(": ")
    counts = {words: int(count) for count, words in (part.split(" ", 1) for part in parts.split(", "))}
    assert sum(counts.values()) == int(total.split()[0])
    return counts


def write_marks(labels):
    """Write labels.csv as the page would, for the labels of some cards by their positions."""
    state = json.loads(page_of().select_one("#state").text)
    lines = [f'"{state["paths"][at]}",{label},{state["digests"][at]}' for at, label in labels.items()]
    Path("labels.csv").write_text("\n".join([state["header"], *lines]))
    return "labels.csv"


def test_it_picks_on_both_sides_of_the_threshold_and_a_few_of_the_strangest(task, model):
    shutil.copytree(task.strange, shutil.copytree(task.test, Path("pool")) / "strange")
    ranked = sorted(rlle.score("pool", model=model), key=lambda row: row.novelty)
    passed = [row.path for row in ranked if row.verdict != "unknown"]
    rejected = [row.path for row in ranked if row.verdict == "unknown"]
    rows = rlle.review("pool", model=model, n=10)
    sides = {why: [row.path for row, own in zip(rows, whys(), strict=True) if own == why] for why in whys()}
    assert passed.index(sides["passed"][0]) > len(passed) / 2
    assert {Path(path).parent.name for path in sides["passed"][:3]} == {"red", "green", "blue"}
    assert set(sides["rejected"]) <= set(rejected)
    assert sides["strangest"] == rejected[-1:]


def test_the_page_accounts_for_every_file(task, model):
    shutil.copytree(task.strange, shutil.copytree(task.test, Path("pool")) / "strange")
    strangest = max(rlle.score("pool", model=model), key=lambda row: row.novelty)
    Image.open(strangest.path).save("pool/again.jpg", quality=98, subsampling=0)
    shutil.copy(strangest.path, "pool/copy.png")
    shutil.copy(task.train / "red/000.png", "pool/trained.png")
    Path("pool/broken.png").touch()
    rows = run("review", "pool", "-n", 8, "--model", model, expect=3).rows
    counts = tally()
    assert sum(counts.values()) == 60
    assert (counts["with a card"], counts["that the model has an answer for"], counts["unreadable"]) == (8, 1, 1)
    shots = [entry.text for entry in cards_of()[2].select(".shots li")]
    assert {rows[2]["path"], *shots} == {strangest.path, "pool/again.jpg", "pool/copy.png"}
    cards = cards_of()
    assert len(cards) == 8 and all(
        len(card.select(".neighbours img")) == 4 and card.select(".heat img") for card in cards
    )
    assert all(image["src"].startswith("data:") for card in cards for image in card.find_all("img"))
    assert f"more unusual than {int(100 * (1 - strangest.p_value))}% of" in cards[2].text
    (enough,) = re.findall(r"-n (\d+)", page_of().select_one("#tally").text)
    rlle.review("pool", model=model, n=int(enough))
    assert "not shown" not in tally()
    assert not page_of().select("#lacking")
    assert ok("review", task.test, "--model", model, "-n", 1, terminal=True).out == ""


def test_no_image_that_the_model_has_a_label_for_comes_back(task, model):
    shutil.copy(model, "rlle.safetensors")
    ok("calibrate", "--data", task.test)
    write_classes(Path("inbox"), {"grey": 20}, 7)
    ok("teach", "inbox")
    assert {row.role for row in table_of() if row.label == "grey"} >= {Role.HELD_OUT}
    shutil.copytree(task.test, "inbox/calibration")
    new = shutil.copy(task.strange / "000.png", "inbox")
    assert [row.path for row in rlle.review("inbox")] == [new]
    ok("teach", write_marks({0: "unknown"}))
    assert "already has every image" in run("review", "inbox").error


def test_the_row_of_a_replaced_file_is_left_out_by_name(task, model):
    shutil.copy(model, "rlle.safetensors")
    rows = rlle.review(shutil.copytree(task.strange, "inbox"), n=3)
    shutil.copy(task.test / "red/000.png", rows[1].path)
    result = ok("teach", write_marks(dict.fromkeys(range(3), "unknown")))
    assert result.json["taught"]["unknown"] == 2
    assert f"have changed since: {Path(rows[1].path).resolve()}." in result.err


def test_a_marked_page_of_a_tiff_is_taught_alone_and_is_named_once_replaced(task, model):
    def write_scan(files):
        first, *others = map(Image.open, files)
        first.save("scan.tif", save_all=True, append_images=others)

    files = sorted(task.strange.iterdir())
    write_scan(files[:3])
    paths = [row.path for row in rlle.review("scan.tif", model=model)]
    for path in ("scan.tif#2", "scan.tif"):
        result = ok("teach", write_marks({paths.index(path): "unknown"}), "--model", model, "-o", "next")
        assert (result.json["taught"]["unknown"], "changed since" in result.err) == (1, False)
    write_scan(files[3:6])
    assert (
        f"changed since: {Path('scan.tif').resolve()}." in run("teach", "labels.csv", "--model", model, "-o", "n").err
    )


def test_a_table_of_nothing_but_stand_ins_is_taught(task, model):
    Path("inbox").mkdir()
    shutil.copy(task.strange / "000.png", "inbox/a.png\nb.png")
    shutil.copy(task.strange / "001.png", "inbox/a.png_b.png")
    at = [row.path for row in rlle.review("inbox", model=model)].index("inbox/a.png\nb.png")
    rlle.teach(write_marks({at: "unknown"}), model=model, output="next")
    assert [row.path for row in rlle.review("inbox", model="next")] == ["inbox/a.png_b.png"]


def test_the_neighbours_are_the_nearest_training_images(task, model):
    query = sorted(task.test.glob("green/*"))[0]
    rlle.review(query, model=model)
    classifier, files = rlle.load(model), sorted(task.train.glob("*/*"))
    features = classifier.features(torch.stack([classifier.preprocess(file) for file in (query, *files)])).detach()
    roots = torch.nn.functional.normalize(features.sign() * features.abs().sqrt())
    nearest = [str(files[row]) for row in (roots[1:] - roots[0]).norm(dim=1).argsort()[:4]]
    (card,) = cards_of()
    assert [image["title"] for image in card.select(".neighbours img")] == nearest
    assert [caption.text for caption in card.select(".neighbours figcaption")] == ["green"] * 4


def test_only_swapped_labels_are_shown_and_teach_corrects_them(task):
    shutil.copytree(task.train, "d")
    swapped = {
        shutil.move(f"d/red/00{n}.png", f"d/{name}/was-red{n}.png") for n, name in enumerate(["blue", "green"] * 3)
    }
    ok(*task.without_data, "--data", "d", "--head-steps", 20)
    for source in (["d"], []):
        rows = doubted(ok("review", *source, "--labels").rows)
        assert {row["path"] for row in rows} == swapped
        assert all((row["label"], row["given_label"]) == ("red", Path(row["path"]).parent.name) for row in rows)
    assert "Labelled" in cards_of()[0].h2.text
    Path("labels.csv").write_text("".join(f"{path},red\n" for path in swapped))
    assert rlle.teach("labels.csv")["taught"]["corrected"] == 6
    assert doubted(rlle.review(labels=True)) == []
    assert "no labels to check" in run("review", task.strange, "--labels").error


def test_an_image_in_two_class_folders_gets_one_card_whose_mark_settles_both(task):
    shutil.copytree(task.test, "d")
    shutil.copy("d/red/000.png", "d/blue/twice.png")
    shutil.copy("d/red/000.png", "d/green/thrice.png")
    ok(*task.without_data, "--data", "d", "--head-steps", 20)
    (row,) = doubted(rlle.review("d", labels=True))
    (card,) = doubted(cards_of())
    assert tally()["that a card stands for"] == 2
    assert "Labelled blue and green and red;" in " ".join(card.h2.text.split())
    assert [button.text for button in card.select("[data-keep]")] == ["Keep blue", "Keep green", "Keep red"]
    Path("labels.csv").write_text(f"path,label\n{row.path},red\n")
    rlle.teach("labels.csv")
    assert doubted(rlle.review(labels=True)) == []


def test_a_label_that_was_kept_stays_checked(task):
    shutil.copytree(task.train, "d")
    for number in range(3):
        shutil.move(f"d/red/00{number}.png", f"d/blue/was-red{number}.png")
    ok(*task.without_data, "--data", "d", "--head-steps", 20)
    rlle.review(labels=True, n=2)
    assert tally()["not shown"] >= 1
    rows = rlle.review(labels=True)
    ok("teach", write_marks({at: row.given_label for at, row in enumerate(rows)}))
    for source in (["d"], []):
        assert rlle.review(*source, labels=True) == []
        assert tally()["that the model has an answer for"] == len(rows)
    assert "No label looks wrong" in page_of().text


def test_one_class_shows_its_strays_and_then_its_strangest_images(task):
    shutil.copytree(task.train / "blue", "good")
    Image.new("RGB", (48, 40)).save("good/black.png")
    strays = ok("finetune", *task.backbone, "--data", "good", "--novelty", "local").json["strays"]
    assert "good/black.png" in strays
    rows = rlle.review(labels=True, n=len(strays) + 3)
    assert whys() == ["stray"] * len(strays) + ["unusual"] * 3
    assert {row.path for row in rows[: len(strays)]} == set(strays)
    assert "strangest images" in page_of().h1.text
    model = load_checkpoint(Path("rlle.safetensors"))
    strangest = model.stored_table.calibration_digests[int(model.calibration.scores["novelty"].argmax())]
    assert FileItem(rows[len(strays)].path, None).digest() == strangest
    assert rlle.review("good", n=len(rows)) == rows
    assert sum(tally().values()) == 61

    rlle.review(task.strange, n=1)
    ok("teach", write_marks({0: "unknown"}))
    taught = json.loads(page_of().select_one("#state").text)["paths"][0]
    assert "already has every image" in run("review", taught).error


def test_the_command_on_the_page_teaches_the_model_that_was_reviewed_from_any_folder(task, model, monkeypatch):
    other = Path(shutil.copy(model, "it's another.safetensors")).resolve()
    (row,) = rlle.review(task.strange, model=other.name, n=1)
    program, *words = shlex.split(page_of().select_one("#command").text)
    Path("downloads").mkdir()
    monkeypatch.chdir("downloads")
    Path("labels.csv").write_text(f"path,label\n{row.path},unknown\n")
    assert program == "rlle"
    assert ok(*words).json["taught"]["unknown"] == 1
    assert other.read_bytes() != model.read_bytes()


def write_parts(root, colours, seed):
    """Three unrelated pictures of each part, so that only their names say that they belong together."""
    rng = np.random.default_rng(seed)
    for part, colour in enumerate(colours):
        (root / colour).mkdir(parents=True, exist_ok=True)
        for shot in range(3):
            picture(COLOURS[colour], rng).save(root / colour / f"part{part}_{shot}.png")
    return root


def test_each_group_of_the_models_rule_gets_one_card_with_its_most_novel_image(task):
    data = write_parts(Path("d"), [*COLOURS] * 6, 0)
    ok(*task.without_data, "--data", data, "--groups", r"part(\d+)", "--head-steps", 20)
    pool = write_parts(Path("pool"), COLOURS, 1)
    strays = [shutil.copy(file, pool) for file in sorted(task.strange.iterdir())[:2]]
    rows = list(rlle.score(pool))
    tops = [max((row for row in rows if f"part{n}" in row.path), key=lambda row: row.novelty).path for n in range(3)]
    result = ok("review", pool)
    assert {row["path"] for row in result.rows} == {*tops, *strays}
    assert "Showing 5 of 11 images" in result.err


def test_the_shots_of_a_mislabelled_part_are_all_shown_and_do_not_vouch_for_each_other(task):
    data = write_parts(Path("d"), [*COLOURS] * 8, 0)
    wrong = {shutil.move(file, data / "red") for file in sorted(data.glob("blue/part0_*"))}
    ok(*task.without_data, "--data", data, "--groups", r"part(\d+)", "--head-steps", 20)
    assert {row.path for row in rlle.review(data, labels=True)} == wrong
    assert {caption.text for caption in page_of().select(".neighbours figcaption")} == {"blue"}


def test_six_exposures_of_a_part_get_one_card_whatever_their_names(model):
    rng = np.random.default_rng(0)
    Path("pool").mkdir()
    for part in range(12):
        original = strange_picture(rng)
        for shot, gain in enumerate(np.linspace(0.7, 1, 6)):
            ImageEnhance.Brightness(original).enhance(gain).save(f"pool/{shot}-{part}.png")
    parts = [Path(row.path).stem.split("-")[1] for row in rlle.review("pool", model=model)]
    assert sorted(map(int, parts)) == list(range(12))


def test_without_the_training_images_the_page_says_what_it_lacks(task, empty_cache):
    ok(*task.without_data, "--data", shutil.copytree(task.test, "d"), "--head-steps", 5)
    Path("d").rename("moved")
    ok("review", task.strange, "-n", 2)
    assert "--train" in page_of().select_one("#lacking").text
    assert not page_of().select(".neighbours img")
    ok("review", task.strange, "-n", 2, "--train", "moved")
    assert len(page_of().select(".neighbours img")) == 8
    assert not page_of().select("#lacking")


def test_labels_are_checked_although_no_image_can_be_opened(task, monkeypatch):
    shutil.copytree(task.test, "d")
    wrong = shutil.move("d/red/000.png", "d/blue/was-red.png")
    ok(*task.without_data, "--data", "d", "--head-steps", 5)
    rlle.review(labels=True)  # Every feature is now at hand.

    def gone(*_):
        raise UnreadableImageError("No such file or directory")

    monkeypatch.setattr(FileItem, "open", gone)
    assert [row.path for row in doubted(rlle.review(labels=True))] == [wrong]
    (card,) = doubted(cards_of())
    assert [caption.text for caption in card.select(".neighbours figcaption")] == ["red"] * 4
    assert len(card.select(".gone")) == 5
    assert "--train" in page_of().select_one("#lacking").text


@pytest.mark.parametrize("holder", ["pool.zip", "pool.npz"])
def test_a_table_can_name_the_rows_of_images_inside_another_file(task, model, holder):
    shutil.make_archive("pool", "zip", task.strange)
    np.savez("pool.npz", images=[np.asarray(Image.open(file)) for file in sorted(task.strange.iterdir())])
    rows = rlle.review(holder, model=model, n=3)
    Path("labels.csv").write_text("path,label\n" + "".join(f"{Path(row.path).resolve()},unknown\n" for row in rows))
    again = list(rlle.score("labels.csv", model=model))
    assert [row.novelty for row in again] == pytest.approx([row.novelty for row in rows], rel=1e-3)
