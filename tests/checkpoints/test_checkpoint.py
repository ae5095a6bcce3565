import json
import os
import shutil
import socket
import struct
import sys
from pathlib import Path

import pytest
import torch
from helpers import ok, rewritten, run, tensors_of
from scipy.stats import spearmanr

import rlle
from rlle.models.backbones.scratch_family import NETWORKS

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format-1"


def assert_holds(new, old):
    """A later version may add keys, at any depth."""
    for key, value in old.items():
        if isinstance(value, dict):
            assert_holds(new[key], value)
        else:
            assert new[key] == value


def test_a_copy_scores_the_same_with_no_network_and_an_empty_cache(task, model, request, monkeypatch):
    expected = ok("score", task.test, "--model", model).rows
    shutil.copy(model, "rlle.safetensors")
    cache = request.getfixturevalue("empty_cache")
    monkeypatch.setattr(socket, "socket", lambda *_, **__: pytest.fail("opened a socket"))
    assert ok("score", task.test).rows == expected
    assert not cache.exists()


def test_the_format_1_fixture_still_opens_and_scores_alike(monkeypatch):
    monkeypatch.chdir(FIXTURES)
    expected = [json.loads(line) for line in Path("scores.jsonl").read_text().splitlines()]
    rows = ok("score", "images", "--model", "model.safetensors").rows
    assert {row["verdict"] for row in expected} == {"ok", "ambiguous", "unknown"}
    for row, old in zip(rows, expected, strict=True):
        if not old["label_set"]:  # A set now always holds the top class.
            old |= {"label_set": [old["label"]], "verdict": old["verdict"].replace("ambiguous", "ok")}
        for field in old:
            assert row[field] == (pytest.approx(old[field], rel=5e-3) if isinstance(old[field], float) else old[field])
    described = ok("info", "model.safetensors", "--json").json
    assert_holds(described, json.loads(Path("info.json").read_text()))


def test_the_fixture_with_fused_novelty_still_scores_alike(monkeypatch):
    monkeypatch.chdir(FIXTURES)
    rows = ok("score", "images", "--model", "fused.safetensors").rows
    for row, old in zip(rows, map(json.loads, Path("fused.jsonl").read_text().splitlines()), strict=True):
        assert row["novelty"] == pytest.approx(old["novelty"], rel=5e-3, abs=0.02)
        assert (row["label"], row["verdict"]) == (old["label"], old["verdict"])


def test_it_keeps_each_calibration_images_scores_and_class(task):
    ok(*task.finetune, "--val", task.test)
    stored, rows = tensors_of("rlle.safetensors"), ok("score", task.test).rows
    # Its novelty is scaled by the other images alone, so it is near a new image's, and not the same.
    assert spearmanr(stored["calibration.novelty"], [row["novelty"] for row in rows]).statistic > 0.98
    for name in ("total", "aleatoric", "epistemic"):
        assert stored[f"calibration.{name}"].tolist() == pytest.approx([row[name] for row in rows], rel=1e-3)
    assert [rlle.info()["classes"][index] for index in stored["calibration.predicted"]] == [r["label"] for r in rows]


def test_a_replaced_checkpoint_is_kept(task, model):
    shutil.copy(model, "rlle.safetensors")
    ok("attach", *task.backbone)
    assert Path("rlle.safetensors.bak").read_bytes() == model.read_bytes()
    assert sorted(path.name for path in Path().iterdir()) == ["rlle.safetensors", "rlle.safetensors.bak"]


def test_reports_name_the_release_that_wrote_the_file_until_it_is_saved_again():
    old, images = FIXTURES / "model.safetensors", FIXTURES / "images"
    for novelty in ([], ["--novelty", "total"]):
        assert ok("evaluate", "--model", old, "--data", images, *novelty).json["model"]["written_by"] == "rlle 0.1.0"
    report = ok(
        "calibrate", "--model", old, "--data", images, "-o", "new", "--false-alarm", 0.5, "--coverage", 0.5
    ).json
    assert report["model"]["written_by"] == rlle.info("new")["written_by"] == f"rlle {rlle.__version__}"


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_a_model_opens_under_a_name_that_is_not_utf8(task, model):
    shutil.copy(model, name := os.fsdecode(b"mod\xe8le.safetensors"))
    assert ok("score", task.test, "--model", name).rows == ok("score", task.test, "--model", model).rows
    assert ok("info", name, "--json").json["classes"] == ["blue", "green", "red"]


def test_a_backup_is_advised_only_where_there_is_one(model):
    Path("m").write_bytes(model.read_bytes()[:100])
    assert ".bak" not in run("info", "m").error
    shutil.copy(model, "m.bak")
    assert "use m.bak" in run("info", "m").error


def test_a_module_from_an_own_loop_is_saved_without_the_stale_calibration(model):
    classifier, inputs = rlle.load(model), torch.randn(2, 3, 32, 32)
    with torch.no_grad():
        classifier.heads.weight.mul_(2)
    rlle.save(classifier)
    assert torch.equal(rlle.load()(inputs), classifier(inputs))
    assert rlle.info()["calibration"] is None


def test_loading_leaves_the_callers_random_numbers_alone(model):
    state = torch.get_rng_state()
    rlle.load(model)
    assert torch.equal(state, torch.get_rng_state())


def architecture(metadata):
    return metadata["members"][0]["architecture"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m, _: m.update(format=6, members="anything"), "format 6, and this rlle reads up to format 5"),
        (lambda m, _: m.update(novelty="future"), "Upgrade rlle"),
        (lambda m, _: m.update(members=m["members"] * 2), "it has no 'weight'"),
        (lambda m, _: m["members"].append(m["members"][0] | {"heads": 1}), "Upgrade rlle"),
        (lambda m, _: architecture(m).update(library="scratch", name="mlp", arguments={"side": 10**5}), "can't build"),
        (lambda m, _: m.update(novelty="guided"), "needs examples"),
        (lambda _, t: t["table.roles"].fill_(0), "list of images doesn't match"),
        (lambda _, t: t["table.has_features"].fill_(False), "list of images doesn't match"),
        (lambda _, t: t.update({"outcomes.labels": torch.zeros(1)}), "calibration doesn't match"),
        (lambda m, _: m.pop("classes"), "missing or wrong 'classes'"),
        (lambda m, _: m["classes"].pop(), "heads don't match"),
        (lambda _, t: t.pop("calibration.novelty"), "it has no 'novelty'"),
        (lambda _, t: t.pop("calibration.evidence"), "it has no 'evidence'"),
        (lambda _, t: t.update({"members.0.landmarks.centre": torch.zeros(1)}), "landmarks don't match"),
        (lambda _, t: t.pop("members.0.backbone.bn1.bias"), "1 missing"),
        (lambda m, _: architecture(m).update(library="os"), "missing or wrong"),
        (lambda m, _: architecture(m).update(name="local-dir:elsewhere"), "no architecture"),
        (lambda m, _: architecture(m)["arguments"].update(checkpoint_path="other.pt"), "would read other files"),
        (lambda m, _: architecture(m)["arguments"].update(pretrained=True), "would read other files"),
        (
            lambda m, _: architecture(m).update(
                library="torchvision", name="resnet18", arguments={"weights": "DEFAULT"}
            ),
            "can't build",
        ),
    ],
)
def test_a_checkpoint_that_is_newer_damaged_or_meddled_with_is_refused(task, model, change, message):
    rewritten(model, change)
    assert message in run("score", task.test).error


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda whole: whole[: len(whole) // 2], "cut short"),
        (lambda whole: whole[:100], "cut short"),
        (lambda _: b"", "not an rlle checkpoint"),
        (lambda _: b"just some notes\n", "not an rlle checkpoint"),
        (lambda _: struct.pack("<Q", 1 << 30) + b"{}", "over the limit of 32 MiB"),
    ],
)
def test_a_file_that_is_no_whole_checkpoint_is_refused(task, model, content, message):
    Path("rlle.safetensors").write_bytes(content(model.read_bytes()))
    for command in (
        ["info"],
        ["score", task.test],
        ["evaluate", "--data", task.test],
        ["finetune", "--data", task.test],
    ):
        assert message in run(*command).error


@pytest.mark.parametrize("command", ["finetune", "attach"])
def test_a_change_to_any_part_of_the_tensors_is_refused(task, model, command):
    ok("attach", *task.backbone, "-o", "attached")
    whole = (model if command == "finetune" else Path("attached")).read_bytes()
    start, half = 8 + int.from_bytes(whole[:8], "little"), len(whole) // 2
    flipped = (whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in (start, half, len(whole) - 1))
    for content in (whole[:half].ljust(len(whole), b"\0"), *flipped):
        Path("rlle.safetensors").write_bytes(content)
        assert "is damaged: its tensors don't match their checksum" in run("score", task.test).error


def test_the_format_3_fixture_still_scores_alike_and_can_be_taught(tmp_path, monkeypatch):
    monkeypatch.chdir(FIXTURES.with_name("format-3"))
    rows = ok("score", "../format-1/images", "--model", "model.safetensors", "--per-class", "--coverage", 0.8).rows
    for row, old in zip(rows, map(json.loads, Path("scores.jsonl").read_text().splitlines()), strict=True):
        for field in old:
            assert row[field] == (pytest.approx(old[field], rel=5e-3) if isinstance(old[field], float) else old[field])
    assert_holds(rlle.info("model.safetensors"), json.loads(Path("info.json").read_text()))
    taught = rlle.teach(model="model.safetensors", unknown="../format-1/images/between.png", output=tmp_path / "m")
    assert [taught["model"]["training"][key] for key in ("images", "taught", "unknown")] == [31, 1, 3]


def test_the_format_2_fixture_still_scores_alike(monkeypatch):
    monkeypatch.chdir(FIXTURES.with_name("format-2"))
    rows = ok("score", "../format-1/images", "--model", "model.safetensors").rows
    for row, old in zip(rows, map(json.loads, Path("scores.jsonl").read_text().splitlines()), strict=True):
        for field in old:
            assert row[field] == (pytest.approx(old[field], rel=5e-3) if isinstance(old[field], float) else old[field])


@pytest.mark.parametrize(
    ("name", "norm"), [("resnet18", 66.9183), ("resnet50", 4651.12), ("resnet10-slim", 9.16797), ("mlp", 2.7963)]
)
def test_the_small_networks_are_what_format_2_means_by_their_names(name, norm):
    """Weights that follow from each tensor's name and shape stand in for checkpoints too large to keep."""
    network = NETWORKS[name](12).eval()
    for key, tensor in network.state_dict().items():
        if key.endswith("bias"):
            tensor.zero_()
        elif tensor.ndim > 1:
            pattern = torch.arange(tensor.numel()).double().add(sum(key.encode())).square().sin()
            tensor.copy_(pattern.view(tensor.shape) * 2 / tensor[0].numel() ** 0.5)
    assert network(torch.linspace(-1, 1, 432).view(1, 3, 12, 12)).norm().item() == pytest.approx(norm, rel=1e-3)


def test_the_format_4_fixture_still_scores_alike_and_is_taught_without_its_images():
    fixture = FIXTURES.with_name("format-4")
    shutil.copy(fixture / "model.safetensors", "model.safetensors")
    shutil.copytree(FIXTURES / "images", "images")
    rows = ok("score", "images", "--model", "model.safetensors").rows
    for row, old in zip(rows, map(json.loads, (fixture / "scores.jsonl").read_text().splitlines()), strict=True):
        assert row["novelty"] == pytest.approx(old["novelty"], rel=5e-3, abs=0.05)
        assert (row["label"], row["label_set"], row["verdict"]) == (old["label"], old["label_set"], old["verdict"])
    assert_holds(rlle.info("model.safetensors"), json.loads((fixture / "info.json").read_text()))
    taught = rlle.teach(model="model.safetensors", unknown="images/between.png")["model"]
    assert [taught["training"][key] for key in ("images", "taught", "corrected", "unknown")] == [38, 1, 1, 3]
    assert taught["history"][-1]["parent"] == json.loads((fixture / "info.json").read_text())["id"]


@pytest.mark.parametrize("name", ["format-5", "format-5-local"])
def test_the_format_5_fixtures_still_score_alike_and_can_be_taught(name):
    fixture = FIXTURES.with_name(name)
    model = shutil.copy(fixture / "model.safetensors", "model.safetensors")
    rows = ok("score", FIXTURES / "images", "--model", model).rows
    for row, old in zip(rows, map(json.loads, (fixture / "scores.jsonl").read_text().splitlines()), strict=True):
        for field in ("confidence", "epistemic", "novelty"):
            assert row[field] == pytest.approx(old[field], rel=2e-2, abs=0.05 if field == "novelty" else 1e-5)
        assert (row["label"], row["label_set"], row["verdict"]) == (old["label"], old["label_set"], old["verdict"])
    assert_holds(rlle.info(model), json.loads((fixture / "info.json").read_text()))
    ok("teach", "--model", model, "--unknown", FIXTURES / "images/between.png")
    taught = ok("score", FIXTURES / "images", "--model", model).rows
    assert [row["label"] for row in taught] == [row["label"] for row in rows]


LOCAL = FIXTURES.with_name("format-4-local")


def test_the_local_fixture_still_scores_alike_and_can_be_taught():
    model = LOCAL / "model.safetensors"
    rows = ok("score", FIXTURES / "images", "--model", model).rows
    for row, old in zip(rows, map(json.loads, (LOCAL / "scores.jsonl").read_text().splitlines()), strict=True):
        assert row["novelty"] == pytest.approx(old["novelty"], rel=5e-3, abs=0.05)
        assert (row["label"], row["verdict"]) == (old["label"], old["verdict"])
    Path("labels.csv").write_text(f"path,label\n{FIXTURES / 'images/red.png'},red\n")
    assert ok("teach", "labels.csv", "--model", model, "-o", "taught").json["model"]["novelty"] == "local"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m, _: m.update(bank=None), "needs a bank of patches"),
        (lambda m, _: m["bank"].update(layer="nowhere"), "bank of patches doesn't match"),
        (lambda m, _: m["bank"].update(channels=3), "bank of patches doesn't match"),
        (lambda _, t: t["members.0.bank.sections"].add_(1), "bank of patches doesn't match"),
        (lambda _, t: t.pop("table.strangeness"), "it has no 'strangeness'"),
        (lambda _, t: t.pop("calibration.patches.sections"), "it has no 'sections'"),
    ],
)
def test_a_damaged_bank_is_refused(change, message):
    rewritten(LOCAL / "model.safetensors", change)
    assert message in run("score", FIXTURES / "images").error


@pytest.mark.parametrize(("old", "new"), [(b"blue", b"glue"), (b"metadata_checksum", b"metadata_checksun")])
def test_one_changed_letter_of_the_metadata_is_refused(model, old, new):
    Path("rlle.safetensors").write_bytes(model.read_bytes().replace(old, new, 1))
    assert "damaged" in run("info").error and "damaged" in run("score", FIXTURES / "images").error
