"""`calibrate`."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import COLOURS, ok, picture, run, tensors_of
from PIL import Image, ImageOps

import rlle


def other_camera(root, seed):
    """The same classes with harsher contrast."""
    rng = np.random.default_rng(seed)
    for name, colour in COLOURS.items():
        Path(root, name).mkdir(parents=True)
        for number in range(40):
            image = picture(colour, rng)
            Image.blend(image, ImageOps.autocontrast(image), 0.35).save(f"{root}/{name}/{number}.png")
    return root


@pytest.mark.parametrize("flags", [[], ["--unlabelled"]])
def test_calibrate_mends_the_false_alarm_rate_that_evaluate_warns_of(model, flags):
    first, second = other_camera("first", 0), other_camera("second", 1)
    before = ok("evaluate", "--model", model, "--data", second)
    assert before.json["in_distribution"]["false_alarm_rate"] > 0.25
    assert "rlle calibrate" in before.json["warnings"][0] and before.json["warnings"][0] in before.err

    result = ok("calibrate", "--model", model, "--data", first, "-o", "rlle.safetensors", *flags)
    assert result.json["calibration"]["n"] == 120
    after = ok("evaluate", "--data", second).json
    assert after["in_distribution"]["false_alarm_rate"] < 0.12 and not after["warnings"]
    old, new = tensors_of(model), tensors_of("rlle.safetensors")
    assert torch.equal(old["calibration.nonconformity"], new["calibration.nonconformity"]) == bool(flags)
    assert all(torch.equal(old[name], new[name]) for name in old if name.startswith("members."))
    temperatures = [rlle.info(each)["calibration"]["temperature"] for each in (model, None)]
    assert (temperatures[0] == temperatures[1]) == bool(flags)


def test_calibrate_says_how_many_images_it_needs(task, model):
    shutil.copy(model, "rlle.safetensors")
    assert "takes 19 calibration images" in run("calibrate", "--data", task.test / "red").error
    assert "takes 99" in run("calibrate", "--data", task.test, "--false-alarm", 0.01).error
    assert Path("rlle.safetensors").read_bytes() == model.read_bytes()


def test_images_that_the_model_trained_on_never_calibrate_it(task, model):
    shutil.copy(model, "rlle.safetensors")
    refused = run("calibrate", "--data", task.train)
    assert "has trained on every image" in refused.error
    shutil.copytree(task.train, "both")
    other_camera("new", 0)
    shutil.copytree("new", "both", dirs_exist_ok=True, copy_function=lambda old, new: shutil.copy(old, f"{new}.png"))
    rlle.calibrate("both", output="mixed")
    rlle.calibrate("new", output="clean")
    scores = [tensors_of(name)["calibration.epistemic"].sort().values for name in ("mixed", "clean")]
    torch.testing.assert_close(*scores, rtol=1e-3, atol=1e-6)


def test_calibrate_writes_to_its_model_and_leaves_the_default_checkpoint_alone(task, model):
    Path("rlle.safetensors").write_bytes(model.read_bytes())
    shutil.copy(model, "other")
    ok("calibrate", "--model", "other", "--data", task.test)
    assert rlle.info("other")["history"][-1]["command"] == "calibrate"
    assert Path("rlle.safetensors").read_bytes() == Path("other.bak").read_bytes() == model.read_bytes()


def test_calibrate_gives_verdicts_to_a_model_from_an_own_loop(task, model):
    rlle.save(rlle.load(model))
    assert "Run that first" in run("calibrate", "--data", task.test, "--novelty", "fused").error
    assert rlle.calibrate(task.test)["model"]["novelty"] == "epistemic"
    assert np.mean([row.verdict == "unknown" for row in rlle.score(task.strange)]) > 0.8


def test_verdicts_can_rest_on_epistemic_alone_and_go_back(task, model):
    stored = tensors_of(model)["calibration.epistemic"]
    for row in ok("score", task.test, "--model", model, "--novelty", "epistemic").rows:
        assert row["novelty"] == row["epistemic"]
        assert row["p_value"] == (1 + (stored >= row["epistemic"]).sum().item()) / 181
    ok("calibrate", "--model", model, "--data", task.test, "--novelty", "epistemic", "-o", "plain")
    ok("calibrate", "--model", model, "--data", task.test, "-o", "fused")
    plain, fused = (ok("score", task.strange, "--model", name).rows for name in ("plain", "fused"))
    assert plain[0]["novelty"] == plain[0]["epistemic"] != fused[0]["novelty"]
    assert ok("score", task.strange, "--model", "plain", "--novelty", "fused").rows == fused
