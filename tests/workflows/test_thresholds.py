"""A few odd images, a second product, rounding or a lesson must not blind a model."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import COLOURS, ok, picture, run, saved_backbone, strange_picture, table_of, write_classes
from PIL import Image

import rlle
from rlle.checkpoints.storage import load_checkpoint
from rlle.checkpoints.table import Role
from rlle.data.items import FileItem
from rlle.finetuning.strangeness import Measure
from rlle.inference.scorer import Scorer
from rlle.runtime.device import choose_compute
from rlle.settings import RuntimeSettings

SIZE = (64, 64)
QUICK = ["--head-steps", 10, "--repulsion-images", 8]


def write_boards(folder, count, seed, *, faulty=False):
    """One layout under a steady camera. A faulty board has one pale square."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    layout = np.asarray(strange_picture(np.random.default_rng(0)).resize(SIZE), float) * 0.6 + 40
    rng = np.random.default_rng(seed)
    for number in range(count):
        pixels = layout + rng.normal(0, 2, layout.shape)
        if faulty:
            top, left = rng.integers(8, 48, 2)
            pixels[top : top + 8, left : left + 8] += 25
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(f"{folder}/board{seed}-{number}.png")
    return folder


def write_tiles(folder, count, seed):
    Path(folder).mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(seed)
    for number in range(count):
        picture(COLOURS["red"], rng, SIZE).save(f"{folder}/tile{seed}-{number}.png")
    return folder


def unknown_share(source):
    return np.mean([row.verdict == "unknown" for row in rlle.score(source)])


def assert_that_it_inspects_boards():
    assert unknown_share(write_boards("faulty", 12, 8, faulty=True)) >= 0.9
    assert unknown_share(write_boards("fresh", 40, 9)) <= 0.2


@pytest.fixture
def finetune(tmp_path):
    return ["finetune", *saved_backbone(tmp_path, "test_resnet"), *QUICK, "--novelty", "local", "--data"]


def test_strays_are_set_aside_and_a_lesson_brings_one_back(finetune):
    write_boards("good", 40, 0)
    write_boards("good", 1, 1, faulty=True)
    for number in range(3):
        Image.new("RGB", SIZE, (number,) * 3).save(f"good/black{number}.png")
    result = ok(*finetune, "good")
    strays = [*(f"good/black{number}.png" for number in range(3)), "good/board1-0.png"]
    assert sorted(result.json["strays"]) == strays and "Set aside 4 images" in result.err
    assert result.json["calibration"]["n"] == 40 and unknown_share(strays[0]) == 1
    assert_that_it_inspects_boards()

    write_boards("good", 2, 2)
    assert rlle.teach("good")["model"]["training"]["strays"] == 4  # Nobody has looked at each of those.
    Path("labels.csv").write_text(f"path,label\n{strays[-1]},good\n")
    assert rlle.teach("labels.csv")["model"]["training"]["strays"] == 3
    assert sorted(ok("finetune", *QUICK, "--data", "good").json["strays"]) == strays[:3]


def test_strays_among_field_images_do_not_calibrate(finetune):
    ok(*finetune, write_boards("good", 30, 0))
    write_boards("field", 30, 1)
    write_tiles("field", 3, 2)
    assert len(rlle.calibrate("field")["strays"]) == 3
    assert_that_it_inspects_boards()


@pytest.mark.parametrize(("boards", "tiles"), [("good", "good"), ("parts/board", "parts/tile")])
def test_each_product_is_judged_against_its_own_kind(finetune, boards, tiles):
    write_boards(boards, 14, 0)
    write_tiles(tiles, 60, 1)
    ok(*finetune, Path(boards).parts[0], "--head-steps", 100, "--head-lr", 0.03)
    assert (load_checkpoint(Path("rlle.safetensors")).clusters is not None) == (boards == tiles)
    assert_that_it_inspects_boards()
    assert unknown_share(write_tiles("fresh-tiles", 40, 2)) <= 0.2


def test_steady_images_get_float32_where_the_default_is_bfloat16(finetune, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    assert ok(*finetune, write_boards("good", 30, 0)).json["model"]["calibration"]["precision"] == "fp32"
    assert rlle.Scorer().compute.precision == "fp32"
    assert_that_it_inspects_boards()


@pytest.mark.parametrize(
    ("has_bf16", "calibrated_in", "expected"),
    [
        (True, None, "bf16"),
        (True, "bf16", "bf16"),
        (True, "fp32", "fp32"),
        (False, "bf16", "fp32"),
        (True, "fp16", "fp32"),
        (False, "int8", "int8"),
    ],
)
def test_auto_follows_the_calibration_where_the_device_can(monkeypatch, has_bf16, calibrated_in, expected):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_bf16)
    assert choose_compute(RuntimeSettings(), calibrated_in).precision == expected
    assert choose_compute(RuntimeSettings(precision="fp32"), calibrated_in).precision == "fp32"


def test_after_a_lesson_the_calibration_has_the_distances_to_the_grown_bank(finetune):
    ok(*finetune, write_tiles("good", 20, 0))
    before = np.array([row.strangeness for row in table_of().having(Role.CROSS_FITTED)])
    Path("good").rename("hidden")
    rlle.teach(Path(write_tiles("lesson/good", 60, 1)).parent)
    Path("hidden").rename("good")
    scorer = Scorer()
    rows = table_of().having(Role.CROSS_FITTED)
    exact = np.array(
        [row.strangeness for row in Measure(scorer.checkpoint, table_of(), scorer.extractor).of_images(rows)]
    )
    assert exact.mean() < 0.97 * before.mean()
    np.testing.assert_allclose([row.strangeness for row in rows], exact, rtol=0.01)


def test_a_typo_that_made_a_second_class_is_undone_by_the_right_label(finetune):
    ok(*finetune, write_tiles("good", 20, 0))
    image = Path(write_tiles("new", 1, 1), "tile1-0.png")
    for label, classes in (("god", ["good", "god"]), ("good", ["good"])):
        Path("labels.csv").write_text(f"path,label\n{image},{label}\n")
        assert rlle.teach("labels.csv")["model"]["classes"] == classes
    assert table_of().get(FileItem(str(image), None).digest()).label == "good"


def test_a_rate_that_the_calibration_cannot_give_is_an_error_that_names_one_that_it_can(task):
    few = write_classes(Path("few"), dict.fromkeys(COLOURS, 5), 0)
    assert "will refuse this model" in ok(*task.without_data, *QUICK, "--data", few).err
    for command in (["score", few], ["evaluate", "--data", few], ["review", task.strange], ["select", few, "-n", 1]):
        assert "use --false-alarm 0.063 or more" in run(*command).error
    assert "unknown" in {row.verdict for row in rlle.score(task.strange, false_alarm=0.063)}


def test_what_a_crop_would_hide_of_a_longer_picture_still_counts(task, model):
    rng = np.random.default_rng(0)
    Path("wide").mkdir()
    for number in range(10):
        wide = strange_picture(rng).resize((144, 40))
        wide.paste(picture(COLOURS["red"], rng), (48, 0))
        wide.save(f"wide/{number}.png")
    shutil.copy(model, "rlle.safetensors")
    assert unknown_share("wide") == 1 and rlle.info()["preprocessing"]["longest"] == 1.25
