"""A classifier that the user has trained: it keeps its predictions, and gains verdicts."""

import re
import shlex
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import timm
import torch
from helpers import (
    COLOURS,
    SIDE,
    TINY,
    ok,
    rewritten,
    run,
    table_of,
    tensors_of,
    tiny_network,
    write_classes,
    write_strange,
)
from PIL import Image
from safetensors.torch import save_file
from server_helpers import served
from torch.nn.functional import cross_entropy

import rlle
from rlle.checkpoints.table import CALIBRATES, LearntBy, Role
from rlle.data.opening import open_source
from rlle.finetuning import plan
from rlle.finetuning.own_classes import with_named_outputs
from rlle.finetuning.own_network import OwnHead
from rlle.finetuning.training import resuming
from rlle.finetuning.training.backbone import BackboneTrainer

DOCS = Path(__file__).parents[2] / "docs"


@pytest.fixture(scope="module")
def own(task, tmp_path_factory):
    """A network that a plain loop trained on `task.train`, attached, and then given a branch. Read-only."""
    root = tmp_path_factory.mktemp("own")
    (root / "classes.txt").write_text("blue\ngreen\nred\n")
    flags = ["--backbone", TINY, "--image-size", SIDE]
    ok("attach", *flags, "--weights", task.weights, "-o", root / "untrained")
    preprocess = rlle.load(root / "untrained").preprocess
    files = sorted(task.train.glob("*/*"))
    images = torch.stack([preprocess(file) for file in files])
    labels = torch.tensor([sorted(COLOURS).index(file.parent.name) for file in files])
    network = tiny_network().train()
    optimizer = torch.optim.Adam(network.parameters(), 3e-3)
    for _ in range(30):
        optimizer.zero_grad()
        cross_entropy(network(images), labels).backward()
        optimizer.step()
    save_file(network.eval().state_dict(), root / "best.safetensors")
    unnamed = [*flags, "--weights", root / "best.safetensors"]
    ok("attach", *unnamed, "--classes", root / "classes.txt", "-o", root / "attached")
    val = write_classes(root / "val", dict.fromkeys(COLOURS, 20), seed=5)
    sources = ["--data", task.train, "--val", val, "--repulsion", task.repulsion, "--head-steps", 100]
    finetune = ["finetune", "--model", root / "attached", *sources]
    ok(*finetune, "--mode", "branch", "--device", "cpu", "--precision", "fp32", "-o", root / "branched")
    mixed = [*sorted(task.test.glob("*/*")), *sorted(task.strange.iterdir())]

    def probabilities(files):
        return network(torch.stack([preprocess(file) for file in files])).softmax(1).detach()

    return SimpleNamespace(
        attached=root / "attached",
        branched=root / "branched",
        weights=root / "best.safetensors",
        unnamed=unnamed,
        named=[*unnamed, "--classes", root / "classes.txt"],
        val=val,
        sources=sources,
        finetune=finetune,
        mixed=mixed,
        probabilities=probabilities,
    )


def assert_keeps_predictions(own, model="rlle.safetensors"):
    rows = rlle.Scorer(model, top_k=3).score(own.mixed)
    temperature = rlle.info(model)["calibration"]["temperature"]
    expected = (own.probabilities(own.mixed).log() / temperature).softmax(1)
    assert [row.label for row in rows] == [sorted(COLOURS)[index] for index in expected.argmax(1)]
    np.testing.assert_allclose([[row.top_k[name] for name in sorted(COLOURS)] for row in rows], expected, atol=1e-4)


def mode_of(model="rlle.safetensors"):
    return rlle.info(model)["training"]["settings"]["mode"]


def test_a_branch_keeps_every_prediction_and_learns_to_doubt_the_repulsion_images(own, task):
    assert_keeps_predictions(own, own.branched)
    before, after = tensors_of(own.attached), tensors_of(own.branched)
    assert all(after[name].equal(tensor) for name, tensor in before.items() if ".backbone." in name)
    assert {name.split(".")[4] for name in after if ".copied." in name} == {"layer2", "layer3", "layer4"}
    assert {row.learnt_by for row in table_of(own.branched).having(Role.TRAINING)} == {LearntBy.BACKBONE}

    def mean(score, source, model):
        return np.mean([getattr(row, score) for row in rlle.score(source, model=model)])

    assert mean("total", task.strange, own.branched) > 0.8 * np.log(3) > mean("total", task.strange, own.attached)
    assert mean("total", task.test, own.branched) < 0.4 * np.log(3)
    assert mean("epistemic", task.strange, own.branched) > 5 * mean("epistemic", task.test, own.branched)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("start", ["attached", "named", "unnamed", "unlabelled"])
def test_by_default_a_network_that_knows_the_classes_keeps_its_predictions_in_float32(own, monkeypatch, start, device):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    words = {"attached": own.finetune, "unlabelled": [*own.finetune, "--unlabelled"]}.get(start)
    result = ok(*(words or ["finetune", *getattr(own, start), *own.sources]), "--device", device)
    assert "no branch, since it needs 500 images" in " ".join(result.err.split())
    assert (result.json["environment"]["precision"], result.json["model"]["novelty"]) == ("fp32", "trained")
    assert result.json["calibration"]["accuracy"] == 1
    assert_keeps_predictions(own)
    assert [rlle.Scorer(**each).compute.precision for each in ({}, {"precision": "bf16"})] == ["fp32", "bf16"]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_with_enough_images_auto_is_a_branch_unless_a_cpu_would_take_long(own, monkeypatch, device):
    monkeypatch.setattr(plan, "_LEAST_BRANCH_IMAGES", 100)
    ok(*own.finetune, "--epochs", 2, "--device", device)
    assert mode_of() == "branch"
    assert_keeps_predictions(own)
    monkeypatch.setattr(plan, "_MOST_BRANCH_FLOPS_ON_A_CPU", 1e6)
    ok(*own.finetune, "--epochs", 2, "--device", device)
    assert mode_of() == ("heads" if device == "cpu" else "branch")


def test_labels_play_no_part_in_a_branch(own, task):
    ok(*own.finetune, "--mode", "branch", "--unlabelled")
    expected = tensors_of(own.branched)
    assert all(each.equal(expected[name]) for name, each in tensors_of("rlle.safetensors").items() if "copied" in name)


def test_without_a_stage_or_with_a_ruined_branch_the_heads_train_alone(own, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("rlle.finetuning.task.find_last_stage", lambda *_: None)
        assert "no last stage" in " ".join(ok(*own.finetune, "--mode", "branch").err.split())
    assert mode_of() == "heads"
    assert_keeps_predictions(own)

    monkeypatch.setattr(plan, "_LEAST_BRANCH_IMAGES", 100)
    monkeypatch.setattr(BackboneTrainer, "run", lambda self, *_: self._classifier.heads.weight.data.neg_())
    assert "so it is dropped" in " ".join(ok(*own.finetune).err.split())
    assert mode_of() == "heads" and not any("copied" in name for name in tensors_of("rlle.safetensors"))
    assert_keeps_predictions(own)


def test_a_branch_needs_a_network_that_knows_the_classes(task, no_work):
    flags = ["--backbone", TINY, "--weights", task.weights, "--image-size", SIDE, "--mode", "branch"]
    two = write_classes(Path("two"), {"blue": 3, "red": 3}, seed=0)
    assert "needs one that was trained on these classes" in run("finetune", *flags, "--data", two).error


def test_classes_that_the_data_lacks_stay(own):
    shutil.copytree(own.val, "some", ignore=shutil.ignore_patterns("red"))
    result = ok("finetune", "--model", own.attached, "--data", "some", "--holdout", 0.5, "--head-steps", 20)
    assert "no images of red" in result.err
    assert_keeps_predictions(own)


def test_numbered_outputs_in_another_order_are_not_taken_for_the_classes(own, task):
    for old, new in (("blue", "c"), ("green", "a"), ("red", "b")):
        shutil.copytree(task.train / old, f"renamed/{new}")
    report = ok("finetune", *own.unnamed, "--data", "renamed", "--head-steps", 200, "--holdout", 0.2).json
    assert not report["model"]["keeps_layer"] and report["calibration"]["accuracy"] == 1


@pytest.mark.parametrize("mode", ["heads", "joint"])
def test_retraining_says_how_many_labels_changed(own, task, mode):
    for old, new in (("blue", "green"), ("green", "blue"), ("red", "red")):
        shutil.copytree(task.train / old, f"swapped/{new}")
    flags = ["--data", "swapped", "--holdout", 0.2, "--head-steps", 400, "--head-lr", 0.02, "--mode", mode]
    result = ok("finetune", "--model", own.attached, *flags, "--repulsion", task.repulsion)
    assert "changed the labels of 24 of the 36 calibration images" in " ".join(result.err.split())
    assert not result.json["model"]["keeps_layer"]


@pytest.mark.parametrize("flags", [[], ["--mode", "heads"]])
def test_the_networks_own_training_images_do_not_calibrate_it(own, task, flags):
    words = ["finetune", "--model", own.attached, "--data", task.train, "--head-steps", 20, *flags]
    assert "Add --val with images that it never saw" in run(*words).error
    assert not Path("rlle.safetensors").exists()
    ok(*words, "--holdout", 0.3)


def test_they_do_not_once_it_has_been_retrained_either(own, task):
    ok(*own.finetune, "--mode", "heads")
    calibrating = {row.digest for row in table_of().having(Role.HELD_OUT)}
    ok("finetune", "--data", task.train, "--head-steps", 5)
    assert {row.digest for row in table_of().having(*CALIBRATES)} == calibrating


def test_they_do_not_if_its_weights_come_with_its_name(own, task):
    timm.models.save_for_hf(tiny_network(), "mine", {"label_names": sorted(COLOURS)}, safe_serialization=True)
    shutil.copy(own.weights, "mine/model.safetensors")
    words = ["finetune", "--backbone", "local-dir:mine", "--image-size", SIDE, "--data", task.train]
    assert "Add --val with images that it never saw" in run(*words).error


@pytest.mark.parametrize("order", [sorted, list], ids=["alphabetical", "numerical"])
def test_outputs_for_over_ten_numbered_folders_get_the_order_that_fits(own, order):
    names = order(map(str, range(12)))
    generator = np.random.default_rng(0)
    for name in names:
        Path("numbers", name).mkdir(parents=True)
        Image.fromarray(generator.integers(256, size=(4, 4, 3), dtype=np.uint8)).save(f"numbers/{name}/0.png")
    model = rlle.load(own.attached)
    features = model.features(torch.stack([model.preprocess(f"numbers/{name}/0.png") for name in names])).detach()
    layer = torch.nn.Linear(features.shape[1], 12)
    layer.load_state_dict({"weight": features, "bias": -features.square().sum(1) / 2})  # The nearest picture wins.
    head = OwnHead(layer, list(map(str, range(12))))
    assert with_named_outputs(head, model, list(open_source("numbers")), sorted(names)).classes == names


def test_unlabelled_images_all_calibrate_and_an_unsure_label_is_never_ok(task, monkeypatch):
    monkeypatch.setattr(plan, "_MANY_WEIGHTS", 1)
    save_file(tiny_network(classes=30).state_dict(), "wide.safetensors")
    flags = ["--backbone", TINY, "--weights", "wide.safetensors", "--image-size", SIDE, "--head-steps", 20]
    report = ok("finetune", *flags, "--data", task.repulsion).json
    assert report["calibration"]["n"] == 60
    rows = ok("score", task.strange).rows
    unsure = [row["verdict"] for row in rows if row["confidence"] < 0.5]
    assert "ambiguous" in unsure and "ok" not in unsure


def test_auto_keeps_the_first_stage_where_joint_training_does_harm(task, monkeypatch):
    def ruin(trainer, *_):
        trainer._classifier.backbone.layer4[0].bn2.weight.data.zero_()
        trainer._classifier.heads.weight.data.neg_()

    words = [*task.finetune, "--holdout", 0.2, "--head-lr", 0.01]
    ok(*words, "--mode", "heads", "-o", "frozen")
    monkeypatch.setattr(BackboneTrainer, "run", ruin)
    monkeypatch.setattr(plan, "choose_mode", lambda *_: "joint")
    assert "the frozen backbone stays" in " ".join(ok(*words).err.split())
    assert mode_of() == "heads" and not rlle.info()["training"]["trained_backbone"]
    frozen = tensors_of("frozen")
    assert all(each.equal(frozen[name]) for name, each in tensors_of("rlle.safetensors").items() if "members" in name)
    assert "Lower --backbone-lr" in ok(*words, "--mode", "joint", "-o", "asked").err


def test_an_interrupted_branch_resumes_to_the_same_file(own, monkeypatch):
    words = [*own.finetune, "--mode", "branch", "--epochs", 2]
    ok(*words, "-o", "whole")
    step = BackboneTrainer.step

    def interrupted(self, number, *rest):
        if number == 7:
            raise KeyboardInterrupt
        return step(self, number, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(BackboneTrainer, "step", interrupted)
        run(*words, expect=130)
    assert resuming.snapshot_path(Path("rlle.safetensors"), 0).exists()
    assert "Resuming after step 7" in ok(*words, "--resume").err
    assert Path("rlle.safetensors").read_bytes() == Path("whole").read_bytes()


def test_every_command_takes_a_branch(own, task):
    shutil.copy(own.branched, "rlle.safetensors")
    flags = ["--data", task.test, "--ood", task.strange, "--baselines", "all", "--train", task.train]
    scores, plain = (
        ok("evaluate", *flags, "--model", model).json["ood"]["strange"]["scores"]
        for model in (own.branched, own.attached)
    )
    assert scores["novelty"]["auroc"] > 0.95
    for name in ("max_softmax", "energy", "knn"):  # The baselines see the network itself.
        assert scores[name]["auroc"] == pytest.approx(plain[name]["auroc"], abs=1e-6)
    assert len(ok("select", task.strange, "-n", 3).rows) == len(ok("review", task.strange, "-n", 3).rows) == 3
    run("drift", task.strange, expect=1)
    with served() as client:
        (answer,) = client.form(own.mixed[:1]).json()
    assert answer["novelty"] == pytest.approx(rlle.Scorer().score(own.mixed[:1])[0].novelty, abs=1e-3)

    yellow = Path("yellow")
    yellow.mkdir()
    for number, file in enumerate(sorted(task.test.glob("red/*"))):
        red = np.asarray(Image.open(file))
        Image.fromarray(red[..., [0, 0, 2]]).save(yellow / f"{number}.png")
    assert ok("teach", "--unknown", yellow).json["comparison"]["unknowns_caught"]["after"] > 0.8
    ok("calibrate", "--data", task.test)
    assert_keeps_predictions(own)
    ok("finetune", *own.sources, "--mode", "branch", "--epochs", 1, "--novelty", "local")
    assert_keeps_predictions(own)
    rlle.save(rlle.load(), "saved")
    assert [row.label for row in rlle.score(task.test, model="saved")] == [row.label for row in rlle.score(task.test)]


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--float32"]])
def test_a_branch_exports(own, flags):
    differences = ok("export", "--model", own.branched, "-o", "model.onnx", *flags).err
    assert "ONNX Runtime is within" in differences


def test_a_branch_opens_after_its_library_has_renamed_the_modules(own):
    rewritten(own.branched, lambda metadata, _: metadata["members"][0]["architecture"].update(branch=["stages.3"]))
    assert rlle.Scorer().score(own.mixed) == rlle.Scorer(own.branched).score(own.mixed)


def test_the_guide_runs_from_attach_to_the_gate(own, task, monkeypatch):
    monkeypatch.setattr(plan, "_LEAST_BRANCH_IMAGES", 100)
    folders = {"train": task.train, "val": own.val, "test": task.test, "other": task.strange}
    for name, target in folders.items():
        Path(name).symlink_to(target)
    write_strange(Path("photos"), 60, seed=8)
    shutil.copy(own.weights, "best.pt")
    Path("classes.txt").write_text("blue\ngreen\nred\n")
    text = (DOCS / "reject.md").read_text().replace("\\\n", "").replace("timm:resnet50", f"{TINY} --image-size {SIDE}")
    attach, finetune, evaluate = (shlex.split(line) for line in re.findall(r"^\$ rlle (.*)", text, re.MULTILINE))
    assert "--val UNSEEN" in " ".join(ok(*attach).err.split())
    ok(*finetune)
    report = ok(*evaluate).json
    assert mode_of() == "branch" and [gate["passed"] for gate in report["gates"]] == [True, True]
    assert report["change"]["labels_changed"]["value"] == 0

    shutil.copytree(task.train, "swapped", ignore=shutil.ignore_patterns("red", "blue"))
    shutil.copytree(task.train / "red", "swapped/blue")
    shutil.copytree(task.train / "blue", "swapped/red")
    ok(
        "finetune",
        "--model",
        "own.safetensors",
        "--data",
        "swapped",
        "--mode",
        "heads",
        "--holdout",
        0.2,
        "--head-lr",
        0.02,
        "--head-steps",
        400,
    )
    failed = run(*evaluate, expect=1).json
    old, new = ([row.label for row in rlle.Scorer(each).score(own.mixed)] for each in ("own.safetensors", None))
    assert failed["change"]["labels_changed"]["value"] == np.mean(np.array(old) != np.array(new)) > 0.4
