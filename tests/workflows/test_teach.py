"""`--unknown` and `teach`."""

import contextlib
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import COLOURS, ok, picture, run, table_of, tensors_of, write_classes

import rlle
from rlle.checkpoints.storage import load_checkpoint, save_checkpoint
from rlle.checkpoints.table import Role
from rlle.data.items import FileItem
from rlle.inference.extractor import Extractor

FIXTURES = Path(__file__).parents[1] / "fixtures"


def write_near(folder, count, seed):
    """A shade of red that the model mostly takes for red."""
    rng, folder = np.random.default_rng(seed), Path(folder)
    folder.mkdir(parents=True)
    for number in range(count):
        picture((190, 72, 38), rng).save(folder / f"{number}.png")
    return folder


def unknown_share(source, **options):
    return np.mean([row.verdict == "unknown" for row in rlle.score(source, **options)])


def counts(path=None):
    return [rlle.info(path)["training"][key] for key in ("images", "taught", "unknown")]


def calibration_digests(path="rlle.safetensors"):
    return load_checkpoint(Path(path)).stored_table.calibration_digests


@pytest.fixture
def quick(task):
    """A model in the working folder, on a copy of the images, that takes few steps to teach."""
    shutil.copytree(task.test, "photos")
    ok(*task.without_data, "--data", "photos", "--head-steps", 60, "--head-lr", 0.02)


def test_examples_catch_their_kind_repel_the_heads_and_leave_the_false_alarms(task, model):
    near, others = write_near("near", 20, 0), write_near("others", 60, 1)
    report = ok(*task.finetune, "--head-steps", 600, "--head-lr", 0.01, "--unknown", near).json
    assert (report["model"]["novelty"], report["calibration"]["n"], counts()) == ("guided", 180, [180, 0, 20])
    assert unknown_share(others) > max(0.7, unknown_share(others, model=model))
    assert unknown_share(write_classes(Path("fresh"), dict.fromkeys(COLOURS, 60), 9)) < 0.09
    before, after = (
        rlle.evaluate(task.test, ood=others, model=each)["ood"]["others"]["scores"]["epistemic"]["auroc"]
        for each in (model, None)
    )
    assert after > before + 0.05
    assert "trained on 20 of the 20 images of near" in ok("evaluate", "--data", task.test, "--ood", near).err
    shutil.copytree(near, shutil.copytree(task.test, Path("field")) / "red/near")
    assert ok("calibrate", "--data", "field").json["calibration"]["n"] == 36


@pytest.mark.parametrize("flags", ["", "--method map", "--mode joint --epochs 1", "--unlabelled"])
@pytest.mark.parametrize("count", [1, 600])
def test_one_example_or_many_work_in_every_mode(task, count, flags):
    rng = np.random.default_rng(0)
    np.savez("near.npz", images=[np.asarray(picture((190, 90, 20), rng)) for _ in range(count)])
    ok(*task.finetune, "--head-steps", 20, "--unknown", "near.npz", *flags.split())
    assert counts()[2] == count and unknown_share("near.npz") > 0.9 and unknown_share(task.test) < 0.2


def test_an_example_among_the_training_images_is_taken_out_of_them(task):
    example = task.train / "red" / "000.png"
    assert "each is also an --unknown image" in ok(*task.finetune, "--head-steps", 5, "--unknown", example).err
    assert FileItem(str(example), None).digest() not in calibration_digests() and counts() == [179, 0, 1]
    assert "needs examples" in run(*task.finetune, "--novelty", "guided").error


@pytest.mark.slow
def test_a_model_with_examples_exports(task):
    pytest.importorskip("onnxruntime")
    ok(*task.finetune, "--unknown", write_near("near", 5, 0))
    assert rlle.export("model.onnx")["largest_differences"]["novelty"] < 0.05


def test_teaching_examples_needs_no_backbone_pass_but_for_them_and_keeps_the_old_file(task, model, monkeypatch):
    shutil.copy(model, "rlle.safetensors")
    near, others, passed = write_near("near", 20, 2), write_near("others", 60, 1), []
    compute = Extractor._compute_into
    monkeypatch.setattr(
        Extractor, "_compute_into", lambda s, into, items, t: passed.append(len(items)) or compute(s, into, items, t)
    )
    result = ok("teach", "--unknown", near)
    assert passed == [20] and Path("rlle.safetensors.bak").read_bytes() == model.read_bytes()
    old, new = tensors_of(model), tensors_of("rlle.safetensors")
    assert all(torch.equal(old[name], new[name]) for name in old if "backbone" in name)
    assert calibration_digests() == calibration_digests(model)

    caught = result.json["comparison"]["unknowns_caught"]
    assert (caught["n"], caught["before"]) == (20, unknown_share(near, model=model))
    assert caught["after"] == pytest.approx(unknown_share(others), abs=0.2) and caught["after"] > caught["before"]
    assert result.json["comparison"]["accuracy"].items() >= {"n": 180, "before": 1, "after": 1}.items()
    assert "Taught unknowns, caught" in result.err


def test_the_after_is_measured_on_images_that_were_not_fitted(quick):
    """Labels that nothing can predict are learnt by heart, which must not show."""
    rng, paths = np.random.default_rng(0), sorted(write_classes(Path("new"), {"red": 30}, 5).glob("*/*"))
    Path("labels.csv").write_text("".join(f"{path},{rng.choice(['red', 'unknown'])}\n" for path in paths))
    caught = rlle.teach("labels.csv")["comparison"]["unknowns_caught"]
    assert caught["after"] < 0.5


def test_lessons_add_up_after_their_files_are_gone_and_the_later_label_wins(quick):
    write_classes(Path("inbox"), {"red": 3, "grey": 25}, 5)
    report = rlle.teach("inbox")
    assert report["taught"].items() >= {"images": 28, "corrected": 0, "unknown": 0, "mistakes": 25}.items()
    assert report["taught"]["new_classes"] == ["grey"]
    assert report["model"]["classes"] == [*COLOURS, "grey"] and report["calibration"]["n"] == 36 + 25
    Path("labels.csv").write_text(
        "path,label\ninbox/red/000.png,blue\ninbox/red/000.png,Unknown\nphotos/red/000.png,GREEN\nphotos/red/001.png,red\n"
    )
    result = ok("teach", "labels.csv")
    assert "GREEN as green" in result.err and result.json["taught"]["corrected"] == 2 and counts() == [63, 27, 1]
    shutil.move("inbox/red/000.png", "back.png")
    shutil.rmtree("inbox")
    Path("labels.csv").write_text("path,label\nback.png,red\n")
    assert rlle.teach(data="labels.csv")["model"]["novelty"] == "fused" and counts() == [64, 28, 0]

    assert table_of().get(FileItem("photos/red/000.png", None).digest()).label == "green"
    rows = list(rlle.score(write_classes(Path("new"), {"grey": 20}, 6)))
    assert np.mean([(row.label, row.verdict) == ("grey", "ok") for row in rows]) > 0.6


def test_a_class_may_be_called_unknown_and_a_new_one_may_have_one_image(task):
    ok(
        *task.without_data,
        "--head-steps",
        20,
        "--data",
        f"{write_classes(Path('d'), {'red': 15, 'unknown': 15}, 0)}:exact",
    )
    write_classes(Path("inbox"), {"unknown": 2, "(unknown)": 3, "blue": 1}, 1)
    assert rlle.teach("inbox")["model"]["classes"] == ["red", "unknown", "blue"] and counts() == [33, 3, 3]


def test_a_model_too_large_for_its_features_asks_for_moved_images(task, monkeypatch, request, empty_cache):
    monkeypatch.setattr("rlle.checkpoints.packing.MOST_FEATURE_BYTES", 1000)
    request.getfixturevalue("quick")
    ok("calibrate", "--data", shutil.copytree(task.train, "field"))
    before, near = calibration_digests(), write_near("near", 3, 0)
    Path("photos").rename("moved")
    Path("field").rename("moved-field")
    assert "36 of the model's 36 training images are not in photos" in run("teach", "--unknown", near).error
    assert "the same files" in run("teach", "--unknown", near, "--train", near).error
    assert "with --val" in run("teach", "--unknown", near, "--train", "moved").error
    Path("moved/red/000.png").unlink()
    assert "Going on without" in ok("teach", "--unknown", near, "--train", "moved", "--val", "moved-field").err
    assert calibration_digests() == before and counts() == [35, 0, 3]

    Path("elsewhere").mkdir()
    with contextlib.chdir("elsewhere"):  # It remembers the new places, and looks beside the checkpoint too.
        report = rlle.teach(write_classes(Path("new"), {"grey": 20}, 0), model="../rlle.safetensors")
    assert report["calibration"]["n"] == 183 and calibration_digests()[:180] == before


def test_a_finetuned_backbone_keeps_its_holdout(task):
    ok(*task.finetune, "--mode", "joint", "--epochs", 1, "--head-steps", 30)
    before = calibration_digests()
    rlle.teach(unknown=task.strange)
    assert calibration_digests() == before and len(before) == 27 and counts() == [153, 0, 20]


def test_a_model_that_keeps_its_layer_learns_unknowns_and_changes_no_label(task):
    ok(*task.finetune, "--unlabelled", "--head-steps", 30)
    before = [row.confidence for row in rlle.score(task.test)]
    rlle.teach(unknown=task.strange)
    assert [row.confidence for row in rlle.score(task.test)] == pytest.approx(before, abs=1e-5)
    assert "can't learn blue, green, red" in run("teach", task.test).error


@pytest.mark.parametrize("flags", ["", "--mode joint --epochs 1", "--val TEST"])
def test_a_checkpoint_without_a_list_of_images_is_taught_from_its_sources(task, flags):
    ok(*task.finetune, "--head-steps", 20, *flags.replace("TEST", str(task.test)).split())
    checkpoint, before = load_checkpoint(Path("rlle.safetensors")), calibration_digests()
    record = checkpoint.training.model_copy(
        update={"trained_backbone": None, "head_training": None, "head_settings": None}
    )
    save_checkpoint(replace(checkpoint, stored_table=None, training=record), Path("rlle.safetensors"))
    for folder in (task.train, task.test, task.repulsion):  # It finds its sources by their names.
        Path(folder.name).symlink_to(folder)
    assert rlle.teach(unknown=task.strange)["model"]["novelty"] == "guided" and calibration_digests() == before
    assert len(table_of().having(Role.REPULSION)) == 60


def test_a_released_checkpoint_is_taught(task, empty_cache):
    command = ["teach", "--model", FIXTURES / "format-1/fused.safetensors", "--unknown", task.strange, "-o", "taught"]
    assert "with --train" in run(*command).error
    ok(*command, "--train", task.train, "--val", task.test)
    assert unknown_share(task.repulsion, model="taught") > 0.9


def test_what_cannot_be_taught_is_refused_and_changes_nothing(task, quick):
    before = Path("rlle.safetensors").read_bytes()
    assert "nothing to teach" in run("teach").error
    assert f"--unknown {task.strange}" in run("teach", task.strange).error
    assert "needs two or more" in run("teach", "--unknown", "photos/red", "--unknown", "photos/blue").error
    ensemble = FIXTURES / "format-2/model.safetensors"
    assert "deep ensemble" in run("teach", "photos", "--model", ensemble, "-o", "other").error
    assert Path("rlle.safetensors").read_bytes() == before
    ok("attach", *task.backbone)
    assert "has not been trained" in run("teach", "photos").error


def test_an_exact_source_adds_a_class_that_differs_only_in_case(quick):
    write_classes(Path("more"), {"Red": 6}, seed=7)
    assert "Reading the label Red as red" in ok("teach", "more", "-o", "merged").err
    ok("teach", "more:exact", "-o", "apart")
    assert sorted(rlle.info("merged")["classes"]) == ["blue", "green", "red"]
    assert sorted(rlle.info("apart")["classes"]) == ["Red", "blue", "green", "red"]
