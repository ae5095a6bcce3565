import json
import shutil
from pathlib import Path

import pytest
import torch
from helpers import COLOURS, ok, run, table_of, tensors_of, write_classes

import rlle
from rlle.checkpoints.table import Role

HEADS = "members.0.heads.weight"


def mean(rows, field):
    return sum(row[field] for row in rows) / len(rows)


def test_the_report_is_piped_or_saved_and_the_summary_goes_to_standard_error(task):
    piped = ok(*task.finetune)
    assert "Using --mode heads" in piped.err and "Out of fold  180 images" in piped.err
    training = piped.json["model"]["training"]
    assert (training["images"], training["settings"]["repulsion_weight"]) == (180, 1 / 180)
    assert piped.json["model"] == rlle.info()
    assert ok(*task.finetune, "--report", "report.json").out == ""
    assert json.loads(Path("report.json").read_text())["calibration"] == piped.json["calibration"]


def test_repulsion_raises_disagreement_on_strange_images_more_than_on_familiar_ones(task, model):
    ok(*task.finetune, "--head-steps", 600, "--head-lr", 0.01, "--method", "lle")
    ratios = []
    for path in (model, "rlle.safetensors"):
        strange, familiar = (ok("score", source, "--model", path).rows for source in (task.strange, task.test))
        ratios.append(mean(strange, "epistemic") / mean(familiar, "epistemic"))
    assert ratios[0] > 2 * ratios[1]


def test_rlle_spreads_the_weights(task):
    spreads = []
    for method in ("rlle", "lle"):
        ok(*task.finetune, "--method", method)
        spreads.append(tensors_of("rlle.safetensors")[HEADS].std(0).mean())
    assert spreads[0] > 1.2 * spreads[1]


@pytest.mark.parametrize("flags", [["--method", "map"], ["--heads", 1]])
def test_one_head_has_no_epistemic_uncertainty_and_still_gives_verdicts(task, flags):
    assert ok(*task.finetune, *flags).json["model"]["heads"] == 1
    rows = ok("score", task.strange).rows
    assert all(row["epistemic"] == 0 < row["total"] for row in rows)
    assert sum(row["verdict"] == "unknown" for row in rows) > 15
    assert "needs several heads" in run("score", task.test, "--novelty", "epistemic").error
    assert "one head" in run("select", task.test, "-n", 1).error


def test_several_repulsion_sources_at_once(task):
    sources = [f"--repulsion={name}" for name in ("patches:2", "generated", "noise", "train")]
    used = ok(*task.finetune, *sources, "--repulsion-images", 20, "--heads", 2).json["model"]["training"]["repulsion"]
    assert used == dict.fromkeys(["repulsion", "patches:2", "generated", "noise", "train"], 20)


def test_the_seed_decides_the_model(task):
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        ok(*task.finetune, "--seed", seed, "-o", name)
        torch.rand(1)
    assert Path("a").read_bytes() == Path("b").read_bytes()
    assert not torch.equal(tensors_of("a")[HEADS], tensors_of("c")[HEADS])


def test_without_data_it_says_that_it_uses_digits_and_so_does_score(task):
    result = ok("finetune", *task.backbone, "--head-steps", 10, "--repulsion-images", 8)
    assert "built-in digits" in result.err
    assert result.json["model"]["classes"] == list("0123456789")
    assert list(result.json["model"]["training"]["repulsion"]) == ["generated", "patches:4"]
    assert "rlle finetune --backbone dinov2-small --data FOLDER" in ok("score", task.strange).err


def test_it_continues_the_default_checkpoint_with_its_heads(task, monkeypatch):
    monkeypatch.setenv("RLLE_MODEL", "mine.safetensors")
    first = ok(*task.finetune, "--heads", 4).json["calibration"]
    before = tensors_of("mine.safetensors")[HEADS]
    again = ["finetune", "--data", task.train, "--method", "lle", "--epochs", 1, "--head-lr", 1e-6]
    result = ok(*again)
    assert "Continuing mine.safetensors" in result.err and "--val" not in result.err
    torch.testing.assert_close(tensors_of("mine.safetensors")[HEADS], before, atol=1e-5, rtol=0)
    # The folds get new heads with as much training, so the calibration neither leaks nor is of untrained heads.
    assert result.json["calibration"]["accuracy"] == first["accuracy"]
    assert result.json["calibration"]["nll_raw"] == pytest.approx(first["nll_raw"], rel=0.2)
    assert "Training the heads afresh: the old ones know 36" in ok(*again, "--holdout", 0.2).err


def test_what_trained_a_backbone_never_calibrates_it(task, monkeypatch):
    ok(*task.finetune, "--mode", "joint", "--epochs", 1, "--head-steps", 5)
    again = ["finetune", "--data", task.train, "--method", "lle", "--head-steps", 5, "-o", "again"]
    assert "--val" not in ok(*again).err
    calibration = ok(*again, "--seed", 1).json["calibration"]
    held_out = {row.digest for row in table_of("again").having(Role.HELD_OUT)}
    assert calibration["trained_on"] == 0 and calibration["n"] >= 20 and held_out.isdisjoint(table_of().trained_on)
    assert "Leaving out 153 images" in ok("calibrate", "--data", task.train, "-o", "again").err
    assert "Leaving out 153 images" in ok("finetune", "--data", task.test, "--val", task.train, *again[3:]).err

    published = rlle.load()
    published.origin = published.origin.model_copy(update={"loaded": "timm:test_resnet.r160_in1k"})
    rlle.save(published)
    ok("finetune", "--data", task.test, "--method", "lle", "--head-steps", 5)
    assert "warning" not in ok(*again, "--new-heads", "--head-steps", 100, "--head-lr", 0.01).err


def test_several_sources_are_merged(task):
    training = ok(*task.finetune, "--data", task.test, "--head-steps", 5).json["model"]["training"]
    assert (training["images"], training["settings"]["data"]) == (216, ["train", "test"])


def test_a_file_in_two_class_folders_is_left_out_and_a_tables_votes_count(task):
    shutil.copytree(task.test, "d")
    for number in range(5):
        shutil.copy(f"d/red/00{number}.png", f"d/blue/copy{number}.png")
    quick = [*task.without_data, "--head-steps", 5, "--data"]
    result = ok(*quick, "d")
    assert "Leaving out 5 images" in result.err and "d/blue/copy0.png = d/red/000.png" in result.err
    assert result.json["model"]["training"]["images"] == 31
    assert ok(*quick, "d:exact").json["model"]["training"]["images"] == 41
    rows = [f"{file},{file.parent.name}\n" for file in task.test.glob("*/*")] + [f"{task.test}/red/000.png,blue\n"]
    Path("votes.csv").write_text("path,label\n" + "".join(rows))
    assert ok(*quick, "votes.csv").json["model"]["training"]["images"] == 37


def test_own_weights_bring_the_advice_to_use_val(task):
    assert "--val" in ok(*task.finetune).err
    ok("attach", *task.backbone)
    assert "--val" in ok("finetune", "--data", task.train, "--method", "lle", "--head-steps", 1).err
    result = ok(*task.finetune, "--val", task.test)
    assert "--val" not in result.err
    assert (result.json["model"]["training"]["images"], result.json["calibration"]["n"]) == (180, 36)


def test_calibration_images_are_kept_apart_from_training_and_repulsion(task):
    assert "also a training image" in run(*task.finetune, "--val", task.train).error
    used = ok(*task.finetune, "--repulsion", task.train, "--holdout", 0.15).json["model"]["training"]["repulsion"]
    assert used["train"] == 153


def test_a_classifiers_own_order_of_classes_is_kept(task):
    Path("classes.txt").write_bytes("red\r\n blue \r\n\r\ngreen\r\n".encode("utf-16"))
    result = ok(*task.finetune, "--classes", "classes.txt", "--head-lr", 0.01, "--mode", "heads")
    assert result.json["model"]["classes"] == ["red", "blue", "green"]
    assert all(row["label"] == Path(row["path"]).parent.name for row in ok("score", task.test).rows)


def test_thin_classes_train_with_a_warning(task):
    result = ok(*task.without_data, "--data", write_classes(Path("d"), {"red": 45, "green": 2, "blue": 1}, 0))
    assert "one or two images, and will be learnt poorly: blue, green" in result.err
    assert result.json["model"]["classes"] == list(COLOURS)


def test_too_few_calibration_images_are_announced(task):
    result = ok(*task.without_data, "--data", write_classes(Path("d"), {"red": 4, "blue": 4}, 0))
    assert f"takes 19 calibration images, and the model has {result.json['calibration']['n']}." in result.err
    assert result.json["calibration"]["novelty_threshold"] is None


def test_unreadable_files_are_left_out_named_and_counted(task):
    shutil.copytree(task.train, "d")
    Path("d/red/broken.jpg").write_bytes(b"<html>")
    result = run(*task.without_data, "--data", "d", expect=3)
    assert "d/red/broken.jpg" in result.err
    assert [entry["path"] for entry in result.json["unreadable"]] == ["d/red/broken.jpg"]
    ok(*task.finetune, "-o", "clean")
    assert torch.equal(tensors_of("clean")[HEADS], tensors_of("rlle.safetensors")[HEADS])
    ok(*task.without_data, "--data", "d", "--skip-unreadable")


def test_a_class_with_nothing_readable_is_left_out_and_named(task):
    shutil.copytree(task.test, "d")
    Path("d/amber").symlink_to("unmounted")
    result = run(*task.without_data, "--data", "d", "--head-lr", 0.01, expect=3)
    assert "no readable image: amber" in result.err
    assert (result.json["model"]["classes"], result.json["calibration"]["accuracy"]) == (list(COLOURS), 1)


@pytest.mark.parametrize("route", ["attach first", "own weights", "forced"])
def test_unlabelled_images_give_verdicts_and_change_no_prediction(task, route):
    Path("flat").mkdir()
    for number, path in enumerate(sorted(task.train.glob("*/*.png"))):
        shutil.copy(path, f"flat/{number}.png")
    ok("attach", *task.backbone)
    before = ok("score", task.test, task.strange).rows
    start = [] if route == "attach first" else task.backbone
    data = [task.train, "--unlabelled"] if route == "forced" else ["flat"]
    ok("finetune", *start, "--data", *data, "--repulsion", task.repulsion, "--head-steps", 400, "--head-lr", 0.01)
    after = ok("score", task.test, task.strange).rows
    assert [row["label"] for row in after] == [row["label"] for row in before]
    assert [row["confidence"] for row in after] == pytest.approx([row["confidence"] for row in before], abs=1e-5)
    assert all(row["label_set"] is None for row in after)
    assert [row["verdict"] for row in after[:36]].count("unknown") <= 5
    assert [row["verdict"] for row in after[36:]].count("unknown") >= 16


def test_training_without_labels_is_refused_where_predictions_would_change(task, model):
    assert "needs labels" in run(*task.finetune, "--unlabelled", "--mode", "joint").error
    assert "no longer keeps" in run("finetune", "--model", model, "--data", task.strange).error
