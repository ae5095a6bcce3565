"""`evaluate --against`."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import ok, run, table_of, write_classes

import rlle
from rlle.data.items import FileItem
from rlle.errors import UnreadableImageError

FIGURES = ("accuracy", "ok_share", "ok_error", "false_alarm_rate")


@pytest.fixture(scope="module")
def earlier(task, tmp_path_factory):
    """It lacks blue, so its classes have other numbers, and it has another backbone and input size."""
    root = tmp_path_factory.mktemp("earlier")
    train = write_classes(root / "train", {"green": 30, "red": 30}, seed=9)
    network = ["--backbone", "mlp", "--mode", "scratch", "--image-size", 8, "--epochs", 3, "--holdout", 0.4]
    ok("finetune", *network, "--data", train, "--head-steps", 100, "--method", "lle", "-o", root / "old")
    return root / "old"


def figures_from_rows(model, *sources, **flags):
    rows = list(rlle.score(*sources, model=model, **flags))
    right = np.array([row.label == Path(row.path).parent.name for row in rows])
    verdicts = np.array([row.verdict for row in rows])
    return {
        "accuracy": right.mean(),
        "ok_share": np.mean(verdicts == "ok"),
        "ok_error": np.mean(~right[verdicts == "ok"]) if "ok" in verdicts else None,
        "false_alarm_rate": np.mean(verdicts == "unknown"),
    }


def test_changes_follow_from_the_rows_of_both_models(task, model, earlier):
    report = rlle.evaluate(task.test, ood={"odd": task.strange}, model=model, against=earlier, false_alarm=0.2)
    shared = [task.test / "green", task.test / "red"]
    for changes, sources in ((report["change"], [task.test]), (report["change"]["shared_classes"], shared)):
        old, new = (figures_from_rows(each, *sources, false_alarm=0.2) for each in (earlier, model))
        for key in FIGURES:
            assert changes[key]["value"] == pytest.approx(new[key] - old[key])
            assert changes[key]["low"] < changes[key]["value"] < changes[key]["high"]
    assert report["change"]["accuracy"]["low"] > 0.1
    old, new = (figures_from_rows(each, task.strange, false_alarm=0.2)["false_alarm_rate"] for each in (earlier, model))
    assert report["against"]["ood"]["odd"]["caught"] == old
    assert report["change"]["ood"]["odd"]["caught"]["value"] == pytest.approx(new - old)
    assert report["against"]["new_classes"] == ["blue"]
    assert report["against"]["model"] == rlle.info(earlier)
    assert any("doesn't know blue, so on those 12 images" in warning for warning in report["warnings"])


def test_gates_take_the_value_and_the_ends(task, model):
    command = ["evaluate", "--model", model, "--against", model, "--data", task.test, "--ood", task.strange]
    ok(*command, "--require", "change.accuracy.value==0", "--require", "change.ood.strange.caught.high>0")
    # Thirty-six images on which two models agree don't show that they are within one point.
    failed = run(*command, "--require", "change.accuracy.low>=-0.01", expect=1)
    assert failed.json["change"]["accuracy"]["low"] == pytest.approx(-1.96 * 2**0.5 / 38, abs=1e-4)


def test_what_one_model_lacks_is_null(task, model):
    Path("classes.txt").write_text("blue\ngreen\nred")
    ok("attach", *task.backbone, "--classes", "classes.txt", "-o", "raw")
    report = rlle.evaluate(task.test, ood=task.strange, model=model, against="raw")
    assert [key for key in FIGURES if report["change"][key]] == ["accuracy"]
    assert report["change"]["ood"]["strange"]["caught"] is None
    assert any("raw is not calibrated" in warning for warning in report["warnings"])
    unlabelled = rlle.evaluate(task.test / "red", model=model, against=model)["change"]
    assert [key for key in FIGURES if unlabelled[key]] == ["ok_share", "false_alarm_rate"]


def test_an_image_that_one_model_cannot_read_is_left_out_for_both(task, model, earlier, monkeypatch, empty_cache):
    opened = FileItem.decoded
    sides = {"blue/000.png": rlle.load(earlier), "green/000.png": rlle.load(model)}

    def fails_for_one(item, decoding):
        for name, network in sides.items():
            if item.path.endswith(name) and decoding == network.preprocessing.decoding():
                raise UnreadableImageError("too deep")
        return opened(item, decoding)

    readable = [file for file in task.test.glob("*/*") if not str(file).endswith(tuple(sides))]
    old, new = (figures_from_rows(each, *readable) for each in (earlier, model))
    monkeypatch.setattr(FileItem, "decoded", fails_for_one)
    report = rlle.evaluate(task.test, model=model, against=earlier)
    assert (report["in_distribution"]["n"], report["against"]["n"], len(report["unreadable"])) == (35, 34, 2)
    assert report["change"]["accuracy"]["value"] == pytest.approx(new["accuracy"] - old["accuracy"])


def test_images_that_the_earlier_model_trained_on_are_counted(task, model):
    warnings = rlle.evaluate(task.train, model=model, against=model)["warnings"]
    trained_on = len(table_of(model).trained_on)
    assert any(warning.startswith(f"{model} trained on {trained_on} of the 180") for warning in warnings)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--against", "nowhere"], "--against nowhere"),
        (["--against", "old", "-o", "old"], "already uses"),
        (["--against", "old", "--max-error", 0.05], "--against old: --max-error 0.05 takes 45"),
        (["--against", "old", "--require", "change.acuracy.low>0"], "Did you mean change.accuracy.low?"),
        (["--require", "change.accuracy.low>0"], "Add --against"),
    ],
)
def test_a_slip_is_refused_before_any_image_is_read(task, model, earlier, flags, message, no_work):
    shutil.copy(earlier, "old")
    assert message in run("evaluate", "--model", model, "--data", task.test, *flags).error
