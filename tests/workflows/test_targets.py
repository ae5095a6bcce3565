"""`--max-error`, `--per-class`, and the figures that go with them."""

import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from helpers import ok, picture, run
from sklearn.metrics import confusion_matrix

import rlle
from rlle.reports.classes import most_confused
from rlle.reports.gates import parse_gates

OLD = Path(__file__).parents[1] / "fixtures" / "format-1" / "fused.safetensors"
SHADES = {"dark": (100, 100, 100), "light": (125, 125, 125), "v1.rare": (122, 112, 102)}


def write_shades(folder, counts, seed):
    """Classes that overlap, so that the model makes mistakes."""
    rng = np.random.default_rng(seed)
    for (name, colour), count in zip(SHADES.items(), counts, strict=True):
        (folder / name).mkdir(parents=True)
        for number in range(count):
            picture(colour + rng.normal(0, 5, 3), rng, (32, 32)).save(folder / name / f"{number}.bmp")
    return folder


@pytest.fixture(scope="module")
def shades(task, tmp_path_factory):
    root = tmp_path_factory.mktemp("shades")
    train, test = write_shades(root / "train", (250, 250, 22), 0), write_shades(root / "test", (150, 150, 40), 1)
    trained = ok(*task.without_data, "--data", train, "--head-lr", 0.01, "--precision", "fp32", "-o", root / "model")
    return ["--model", root / "model"], test, trained


def test_the_figures_follow_from_the_rows(shades):
    model, test, _ = shades
    model = [*model, "--coverage", 0.5]  # So that some ok images are wrong.
    result, rows = ok("evaluate", *model, "--data", test), ok("score", test, *model).rows
    known, truth = result.json["in_distribution"], [Path(row["path"]).parent.name for row in rows]
    passed = [row["label"] != label for row, label in zip(rows, truth, strict=True) if row["verdict"] == "ok"]
    assert (known["ok_share"], known["ok_error"]) == pytest.approx((len(passed) / 340, np.mean(passed)))
    assert 0 < known["intervals"]["ok_error"]["low"] < known["ok_error"] < known["intervals"]["ok_error"]["high"]
    matrix = confusion_matrix(truth, [row["label"] for row in rows])
    assert [list(row.values()) for row in known["confusion"].values()] == matrix.tolist()
    for name, figures in known["per_class"].items():
        own = [row for row, label in zip(rows, truth, strict=True) if label == name]
        hits = [(row["label"] == name, row["verdict"] == "unknown", name in row["label_set"]) for row in own]
        assert list(figures.values()) == pytest.approx([len(own), *np.mean(hits, 0)])
    assert [line.split("  ")[0] for line in result.err.splitlines() if "%" in line and ":" not in line][:3] == [
        "False alarms",
        "Automated (ok)",
        "Errors among ok",
    ]


def test_a_rare_class_is_named_and_does_not_pass_as_another(shades):
    model, test, trained = shades
    gate = ["--data", test, "--require", "in_distribution.per_class.v1.rare.coverage>=0.85"]
    assert "hardly learnt v1.rare" in trained.err
    passed = ok("evaluate", *model, *gate).json["in_distribution"]["passed"]["v1.rare"]
    assert passed["dark"] + passed["light"] <= 0.15
    after = ok("evaluate", *model, *gate, "--per-class", "--require", "in_distribution.confusion.dark.v1.rare<150")
    assert "coverage is clearly" not in after.err
    strict = ok("score", test, *model, "--per-class", "--coverage", 0.99)
    assert "Every label set holds v1.rare" in strict.err and "takes 99 calibration images of each" in strict.err
    assert all(row["label"] == row["label_set"][0] and "v1.rare" in row["label_set"] for row in strict.rows)


def test_an_error_target_holds_in_every_command(shades):
    model, test = shades[0], write_shades(Path("test"), (170, 170, 15), 2)  # In the calibration's proportions.
    targets = ["--coverage", 0.5, "--max-error", 0.015]
    plain, strict = (ok("evaluate", *model, "--data", test, *flags).json for flags in (targets[:2], targets))
    assert strict["in_distribution"]["ok_error"] < 0.015 < plain["in_distribution"]["ok_error"]
    assert strict["targets"] == {"false_alarm": 0.05, "coverage": 0.5, "max_error": 0.015, "error_confidence": 0.9}
    rows = rlle.Scorer(model[1], coverage=0.5, max_error=0.015).score(sorted(test.glob("*/*")))
    assert np.mean([row.verdict == "ok" for row in rows]) == strict["in_distribution"]["ok_share"] > 0.2
    assert "takes 2302 calibration images" in run("score", test, *model, "--max-error", 0.001).error


@pytest.mark.slow
def test_an_exported_model_has_the_same_bars(shades):
    onnx = pytest.importorskip("onnx")
    model, test, _ = shades
    targets = ["--coverage", 0.7, "--max-error", 0.06, "--per-class"]
    ok("export", *model, *targets, "-o", "m.onnx")
    about = {each.key: json.loads(each.value) for each in onnx.load("m.onnx").metadata_props}
    least, bar = dict(zip(SHADES, about["label_set"]["least_probability"], strict=True)), about["max_error"]
    for row in rlle.score(test, model=model[1], top_k=3, coverage=0.7, max_error=0.06, per_class=True):
        assert row.label_set == [name for name, p in row.top_k.items() if name == row.label or p >= least[name]]
        clear = len(row.label_set) == 1 and row.confidence >= bar["least_confidence"]
        assert (row.verdict == "ok") == (clear and row.p_value > bar["false_alarm"])


def test_a_confident_right_image_is_ok(task, model):
    rows = ok("score", task.test, "--model", model, "--coverage", 0.5).rows
    assert all(row["label_set"] == [row["label"]] and row["verdict"] != "ambiguous" for row in rows)


@pytest.mark.parametrize("flags", [["--max-error", 0.1], ["--per-class"]])
def test_an_older_checkpoint_is_told_to_calibrate_and_then_works(task, flags):
    assert "Run `rlle calibrate`" in run("score", task.test, "--model", OLD, *flags).error
    ok("calibrate", "--model", OLD, "--data", task.train, "-o", "rlle.safetensors")
    assert Counter(row["verdict"] for row in ok("score", task.test, *flags).rows)["ok"] > 20
    ok("calibrate", "--data", task.train, "--unlabelled")
    assert Counter(row["verdict"] for row in ok("score", task.test, *flags).rows)["ok"] > 20


def test_evaluate_counts_the_images_that_the_model_trained_on(task, model):
    shutil.copytree(task.test, "d")
    for number in range(7):
        shutil.copy(task.train / f"red/00{number}.png", f"d/red/renamed{number}.png")
    result = ok("evaluate", "--model", model, "--data", "d")
    assert result.json["in_distribution"]["trained_on"] == 7
    assert "trained on 7 of the 43 images of d" in result.json["warnings"][0] and "7 of the 43" in result.err


def test_a_large_confusion_matrix_shows_its_worst_pairs_and_gates_see_its_zeros():
    confusion = {str(number): Counter({str(number): 50}) for number in range(1000)}
    confusion["7"]["900"], confusion["500"]["3"] = 4, 9
    assert most_confused(confusion, 5) == ["500", "3", "7", "900", "0"]
    assert [gate.check({"c": confusion})["value"] for gate in parse_gates(["c.7.900<1", "c.7.8<1"])] == [4, 0]


@pytest.mark.parametrize(
    "command",
    [
        "score t.csv:test -o t.csv",
        "score t.csv -o link.csv",
        "score t.csv -o d/../t.csv",
        "score t.csv -o d/red/000.png",
        "score d -o d/red/000.png",
        "score *.zip -o d.zip",
        "evaluate --data d --ood x=t.csv:test --html t.csv",
        "drift t.csv:train -o t.csv",
        "review t.csv:test -o t.csv",
        "teach t.csv:train --report t.csv",
        "teach --unknown d.zip -o d.zip",
        "finetune --data d --repulsion d.zip -o d.zip",
        "calibrate --data d --model rlle.safetensors.bak -o rlle.safetensors",
        "attach --backbone local-dir:saved -o saved/model.safetensors",
    ],
)
def test_no_command_overwrites_its_own_input(task, model, command, no_work):
    shutil.make_archive("d", "zip", shutil.copytree(task.test, "d"))
    Path("t.csv").write_text("path,label,split\nd/red/000.png,red,train\nd/red/001.png,red,test\n")
    Path("link.csv").hardlink_to("t.csv")
    Path("saved").mkdir()
    for name in ("rlle.safetensors", "rlle.safetensors.bak", "saved/model.safetensors"):
        shutil.copy(model, name)
    assert "Can't write" in run(*command.split()).error
