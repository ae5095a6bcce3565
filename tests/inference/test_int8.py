"""`--precision int8`, through the commands."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import ok, run, saved_backbone, write_classes

import rlle
from rlle.checkpoints.storage import load_checkpoint
from rlle.data.opening import open_source
from rlle.models.ensemble import Normalise

INT8 = ["--precision", "int8"]
QUICK = ["--head-steps", 60, "--head-lr", 0.03, "--repulsion-images", 16]
MISMATCH = "stated rates may not hold"


@pytest.fixture(scope="module")
def transformer(task, tmp_path_factory):
    """A small transformer's model, calibrated in float32. Read-only."""
    root = tmp_path_factory.mktemp("transformer")
    finetune = ["finetune", *saved_backbone(root, "test_vit"), *QUICK, "--data", task.train]
    ok(*finetune, "--precision", "fp32", "-o", root / "model")
    return SimpleNamespace(finetune=finetune, model=root / "model")


def said(result):
    return " ".join(result.err.split())


def test_what_int8_cannot_do_is_refused_with_the_remedy(task, model, transformer, monkeypatch):
    assert "linear layers" in run("score", task.test, "--model", model, *INT8).error
    score = ["score", task.test, "--model", transformer.model, *INT8]
    assert "Leave out --device cuda" in run(*score, "--device", "cuda").error
    assert "can't train in int8" in run(*transformer.finetune, *INT8, "--mode", "joint").error
    monkeypatch.setitem(sys.modules, "openvino", None)
    error = run(*score).error
    assert "--precision int8" in error and "'openvino' extra" in error


@pytest.mark.slow
def test_the_features_are_rounded_and_no_more(task, transformer):
    scorer = rlle.Scorer(transformer.model, precision="int8")
    items = [*open_source(task.test), *open_source(task.strange)]
    classifier = load_checkpoint(transformer.model).classifier
    preprocessing = classifier.preprocessing
    pixels = np.stack([preprocessing.crop(item.open(preprocessing.decoding())) for item in items])
    with torch.no_grad():
        expected = classifier.backbone(Normalise(preprocessing)(torch.from_numpy(pixels))).flatten(1)
    errors = (scorer.features(items, "", None).values - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.min() > 1e-3 and errors.max() < 0.05

    operations = scorer.extractor.backend._compiled.get_runtime_model().get_ops()
    weights = [each for each in operations if each.get_output_element_type(0).get_type_name() in ("i8", "u8")]
    assert len(weights) >= 4 * len(classifier.backbone.blocks)


@pytest.mark.slow
@pytest.mark.parametrize("novelty", ["fused", "local"])
def test_a_model_that_was_finetuned_in_int8_keeps_its_false_alarm_rate(task, transformer, tmp_path, novelty):
    report = ok(*transformer.finetune, *INT8, "--novelty", novelty).json
    assert report["environment"]["precision"] == report["model"]["calibration"]["precision"] == "int8"
    write_classes(tmp_path / "fresh", dict.fromkeys(report["model"]["classes"], 100), 7)
    known = ok("score", tmp_path / "fresh", *INT8, "--false-alarm", 0.2)
    assert MISMATCH not in said(known)
    assert np.mean([row["verdict"] == "unknown" for row in known.rows]) == pytest.approx(0.2, abs=0.12)
    assert all(row["verdict"] == "unknown" for row in ok("score", task.strange, *INT8).rows)


@pytest.mark.slow
def test_a_calibration_in_the_other_kind_of_precision_is_named(task, transformer):
    before = ok("score", task.test, "--model", transformer.model, *INT8)
    assert "Run `rlle calibrate --precision int8`" in said(before)
    assert MISMATCH not in said(
        ok("calibrate", "--data", task.test, "--model", transformer.model, "-o", "rlle.safetensors", *INT8)
    )
    assert MISMATCH not in said(ok("score", task.test, *INT8))
    assert ok("drift", task.test).json["environment"]["precision"] == "int8"
    for command in (["score", task.test], ["drift", task.test], ["teach", "--unknown", task.strange]):
        assert "Add --precision int8" in said(ok(*command, "--precision", "fp32"))
