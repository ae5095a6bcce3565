"""A model's id and history, and what happens to its lessons when commands follow each other."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from helpers import COLOURS, ok, picture, run, table_of, write_classes
from PIL import ImageEnhance

import rlle
from rlle.checkpoints.storage import load_checkpoint
from rlle.checkpoints.table import CALIBRATES, TRAINS
from rlle.data.items import FileItem
from rlle.inference.backends import choose_backend, int8
from rlle.inference.cache_keys import features_key
from rlle.runtime import versions
from rlle.runtime.device import choose_compute
from rlle.settings import RuntimeSettings

FIXTURES = Path(__file__).parents[1] / "fixtures"
MODEL = Path("rlle.safetensors")


@pytest.fixture
def finetune(task):
    """Train quickly on a copy of the images, which a test may change."""
    shutil.copytree(task.test, "photos")
    return lambda *flags: ok(*task.without_data, "--head-steps", 30, "--head-lr", 0.02, *flags)


def lesson(text):
    Path("labels.csv").write_text("path,label\n" + text)
    return "labels.csv"


def test_the_history_names_each_parent_and_what_was_added(task, finetune):
    first = finetune("--data", "photos").json["model"]["id"]
    second = rlle.teach(write_classes(Path("new"), {"grey": 5}, 0), unknown=task.strange)["model"]["id"]
    third = rlle.calibrate(task.train)["model"]["id"]
    assert len({first, second, third}) == 3 and rlle.info()["id"] == third
    assert rlle.info()["history"] == [
        {
            "command": "finetune",
            "parent": None,
            "added": {"images": 36, "held_out": 0, "unknown": 0},
            "new_classes": [],
        },
        {
            "command": "teach",
            "parent": first,
            "added": {"images": 5, "corrected": 0, "unknown": 20},
            "new_classes": ["grey"],
        },
        {"command": "calibrate", "parent": second, "added": {"calibration": 180}, "new_classes": []},
    ]
    shown = ok("info").out
    assert third in shown and f"teach of {first}: 5 images, 20 unknown, the classes grey" in shown


def test_equal_models_have_equal_ids_wherever_their_images_were(task, finetune):
    ids = [finetune(*flags).json["model"]["id"] for flags in (["--data", "photos"], ["--data", task.test])]
    assert ids[0] == ids[1] != finetune("--data", "photos", "--seed", 1).json["model"]["id"]


@pytest.mark.parametrize("number", [1, 2, 3])
def test_an_old_file_has_the_same_id_with_and_without_loading_it(number):
    path = FIXTURES / f"format-{number}/model.safetensors"
    described = rlle.info(path)
    assert (described["id"], described["history"]) == (load_checkpoint(path).id, [])


def test_the_file_alone_can_be_reviewed_and_taught_in_another_precision(task, finetune, empty_cache):
    digest = FileItem(str(Path("photos/red/000.png").rename("photos/blue/wrong.png")), None).digest()
    finetune("--data", "photos")
    shutil.rmtree("photos")
    shutil.rmtree(empty_cache)
    assert len(rlle.review(task.strange, n=3)) == 3
    (issue, *_) = rlle.review(labels=True)
    assert (issue.path, issue.given_label, issue.label) == (f"image {digest.hex()[:12]}", "blue", "red")
    Path("marks.csv").write_text(f"path,label,rlle_hash\ngone.png,red,h{digest.hex()}\n")
    report = rlle.teach("marks.csv", unknown=task.strange, precision="bf16")
    assert (report["taught"]["corrected"], report["calibration"]["n"], report["calibration"]["accuracy"]) == (1, 36, 1)


def test_an_old_file_is_taught_although_one_training_image_is_gone(monkeypatch):
    monkeypatch.setenv("RLLE_CACHE", "cache")  # The shared one may know of another test's copy of the image.
    shutil.copytree(FIXTURES / "format-3", ".", dirs_exist_ok=True)
    arrays = dict(np.load("train.npz"))
    np.savez("train.npz", **{name: values[1:] for name, values in arrays.items()})
    result = ok("teach", "--model", "model.safetensors", "--unknown", FIXTURES / "format-1/images/between.png")
    assert "1 of the model's 30 training images" in result.err
    Path("train.npz").unlink()
    rlle.teach(model="model.safetensors", unknown=FIXTURES / "format-1/images/blue.png")
    assert len(table_of("model.safetensors").having(*TRAINS)) == 30


def test_training_images_that_were_given_to_calibrate_only_go_on_training(task, finetune):
    finetune("--data", "photos")
    field = write_classes(Path("field"), dict.fromkeys(COLOURS, 8), 7)
    for path in sorted(Path("photos").glob("*/*"))[:15]:
        shutil.copy(path, field / path.parent.name / f"copy-{path.name}")
    assert rlle.calibrate(field)["calibration"].items() >= {"n": 24, "trained_on": 0}.items()
    report = rlle.teach(unknown=task.strange)
    assert (report["model"]["training"]["images"], report["calibration"]["n"]) == (36, 24)


def test_finetune_on_other_classes_names_those_that_go(finetune):
    finetune("--data", "photos")
    errors = ok("finetune", "--data", write_classes(Path("new"), {"a": 12, "b": 12}, 0), "--head-steps", 1).err
    assert "lacks: blue, green, red. To add to its classes instead, use `rlle teach`" in errors


def test_a_bare_finetune_leaves_ones_own_model_alone(finetune):
    finetune("--data", "photos")
    before = MODEL.read_bytes()
    result = ok("finetune", "--method", "lle", "--head-steps", 1, "--holdout", 0.1)
    assert MODEL.read_bytes() == before and result.json["model"]["path"] == "rlle-digits.safetensors"


def test_patients_that_move_to_a_new_class_stay_their_groups(finetune):
    for path in sorted(Path("photos").glob("*/*")):
        path.rename(path.with_name(f"patient{list(COLOURS).index(path.parent.name)}{int(path.stem) // 3}_{path.name}"))
    finetune("--data", "photos", "--groups", r"patient(\d+)")
    moved = sorted(Path("photos/red").iterdir())[:9]
    compared = rlle.teach(lesson("".join(f"{path},rust\n" for path in moved)))["comparison"]["taught_accuracy"]
    assert len({row.group for row in table_of() if row.label == "rust"}) == compared["groups"] == 3
    assert "no group in the new images" in run("teach", "labels.csv", "--groups", "nothing").error


@pytest.mark.parametrize("flags", [[], ["--groups", r"part(\d+)"]])
def test_exposures_of_one_part_count_as_one_group_and_do_not_vouch_for_each_other(task, finetune, flags):
    """These parts are ordinary reds. One can be told from the class only by another shot of itself."""
    finetune("--data", task.train)
    Path("inbox").mkdir()
    rng = np.random.default_rng(5)
    for part in range(4):
        original = picture(COLOURS["red"], rng)
        for shot in range(6):
            ImageEnhance.Brightness(original).enhance(1 + shot / 100).save(f"inbox/part{part}_{shot}.png")
    result = ok("teach", "--unknown", "inbox", *flags)
    caught = result.json["comparison"]["unknowns_caught"]
    assert (caught["n"], caught["too_few"]) == (24, True) and caught["after"] <= 0.5
    assert caught["groups"] == 4 if flags else caught["groups"] <= 4
    assert caught["change"]["low"] < 0 < caught["change"]["high"] and "Too few groups to tell" in result.err


def test_two_lessons_at_once_are_both_kept(task, finetune):
    finetune("--data", "photos")
    folders = [write_classes(Path(name), {name: 4}, seed) for seed, name in enumerate(["ash", "slate"])]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(rlle.teach, folders))
    assert set(rlle.info()["classes"]) == {*COLOURS, "ash", "slate"}


def test_the_same_lesson_twice_leaves_the_model_and_its_backup_alone(task, finetune):
    finetune("--data", "photos")
    first = rlle.teach(unknown=task.strange)
    before = {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in Path().glob("rlle.*")}
    result = ok("teach", "--unknown", task.strange)
    assert {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in Path().glob("rlle.*")} == before
    assert "nothing new" in result.err and result.json["model"]["id"] == first["model"]["id"]
    for key in ("n", "accuracy", "temperature", "novelty_threshold", "ok_share", "ok_error"):
        assert result.json["calibration"][key] == pytest.approx(first["calibration"][key])
    rlle.teach(unknown=task.strange, output="next")
    assert Path("next").read_bytes() == MODEL.read_bytes()


def test_the_order_of_a_tables_rows_does_not_change_the_model(task, finetune):
    def table(paths, seed):
        return lesson(
            "".join(f"{path},{path.parent.name}\n" for path in np.random.default_rng(seed).permutation(paths))
        )

    expected = finetune("--data", "photos", "-o", "folder").json["model"]["id"]
    assert finetune("--data", table(sorted(Path("photos").glob("*/*")), 0)).json["model"]["id"] == expected
    more = sorted(task.train.glob("*/00*"))
    assert len({rlle.teach(table(more, seed), output=f"taught{seed}")["model"]["id"] for seed in (0, 1)}) == 1


def test_corrected_images_that_trained_the_backbone_do_not_calibrate_their_new_class(finetune):
    finetune("--data", "photos", "--mode", "joint", "--epochs", 1)
    seen = [row for row in table_of().having(*TRAINS) if row.label == "red"][:7]
    rlle.teach(lesson("".join(f"{row.path},rust\n" for row in seen)))
    assert {row.digest for row in table_of().having(*CALIBRATES)}.isdisjoint(row.digest for row in seen)


def test_a_copy_of_a_file_trains_twice_and_calibrates_once(finetune):
    shutil.copy("photos/red/000.png", "photos/red/copy.png")
    report = finetune("--data", "photos").json
    assert (report["model"]["training"]["images"], report["calibration"]["n"]) == (37, 36)


@pytest.mark.parametrize(
    ("library", "precision", "starts_anew"),
    [("transformers", "fp32", True), ("nncf", "fp32", False), ("nncf", "int8", True), ("openvino", "int8", True)],
)
def test_an_upgrade_of_a_library_starts_a_new_cache_for_the_features_that_it_computes(
    model, monkeypatch, request, library, precision, starts_anew
):
    def key():
        versions.code_digest.cache_clear()
        return features_key(classifier, choose_backend(classifier, compute, None).identity)

    request.addfinalizer(versions.code_digest.cache_clear)
    monkeypatch.setattr(int8, "check_backbone", lambda _: None)
    classifier, compute = rlle.load(model), choose_compute(RuntimeSettings(precision=precision))
    before = key()
    installed = versions.version
    monkeypatch.setattr(versions, "version", lambda name: "99" if name == library else installed(name))
    assert (key() != before) == starts_anew
