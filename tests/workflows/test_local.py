"""`--novelty local` and models of one class, through the commands."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import COLOURS, ok, picture, run, saved_backbone, strange_picture, tensors_of
from sklearn.metrics import roc_auc_score

import rlle
from rlle.checkpoints.storage import load_checkpoint
from rlle.data.items import FileItem, item_of
from rlle.finetuning import patches, strangeness
from rlle.finetuning.one_class import with_one_class
from rlle.finetuning.sources import Listed
from rlle.inference.extractor import Extractor
from rlle.settings import FinetuneSettings

SIZE = (96, 64)
SPOT = 10
QUICK = ["--head-steps", 60, "--head-lr", 0.03]


def part(rng, colour="red", spot=None):
    image = picture(COLOURS[colour], rng, SIZE)
    if spot:
        image.paste(strange_picture(rng).resize((SPOT, SPOT)), spot)
    return image


def write_parts(folder, count, seed, colour="red", *, spotted=False):
    rng = np.random.default_rng(seed)
    folder = Path(folder)
    folder.mkdir(parents=True)
    for number in range(count):
        spot = tuple(int(rng.integers(side - SPOT)) for side in SIZE) if spotted else None
        part(rng, colour, spot).save(folder / f"{seed}-{number:03}.png")
    return folder


@pytest.fixture(scope="module")
def line(tmp_path_factory):
    """A model of good parts alone, and further parts with and without a spot. Read-only."""
    root = tmp_path_factory.mktemp("line")
    write_parts(root / "train" / "good", 80, 0)
    backbone = saved_backbone(root, "test_resnet")
    result = ok("finetune", *backbone, *QUICK, "--data", root / "train", "-o", root / "model", "--device", "cpu")
    return SimpleNamespace(
        train=root / "train",
        good=write_parts(root / "good", 100, 1),
        spotted=write_parts(root / "spotted", 20, 2, spotted=True),
        model=root / "model",
        finetune=["finetune", *backbone, *QUICK],
        result=result,
    )


def column(name, source, model, *flags):
    return np.array([row[name] for row in ok("score", source, "--model", model, *flags).rows])


def unknown_share(source, model, *flags):
    return (column("verdict", source, model, *flags) == "unknown").mean()


def peak_of(scorer, image):
    ((_, explanation),) = next(scorer.explained([item_of(image, "image")]))
    heat = explanation.heat
    row, place = np.unravel_index(heat.argmax(), heat.shape)
    return np.array([(place + 0.5) / heat.shape[1], (row + 0.5) / heat.shape[0]]) * image.size, heat


def test_good_images_alone_give_a_local_model_that_sees_a_spot(line):
    assert line.result.json["model"]["novelty"] == "local" and line.result.json["share_seen"] == 1
    assert "squashed to 64 x 64, from all of each picture" in " ".join(line.result.err.split())
    assert f"{line.result.json['patch_pixels'][0]} x " in line.result.err
    for word in ("ccuracy", "Heads", "Repulsion  ", "temperature", "wrong"):
        assert word not in line.result.err + ok("info", line.model, terminal=True).out
    assert set(column("verdict", line.good, line.model)) <= {"ok", "unknown"}
    assert unknown_share(line.good, line.model) <= 0.12
    assert unknown_share(line.spotted, line.model) >= 0.9


@pytest.mark.parametrize("architecture", ["test_resnet", "test_vit", "test_convnext"])
@pytest.mark.parametrize("framing", [None, "pad"])
def test_the_heat_peaks_on_the_spot_with_the_model_file_alone(line, tmp_path, architecture, framing):
    shutil.copytree(line.train, "train")
    ok(
        "finetune",
        *saved_backbone(tmp_path, architecture),
        *QUICK,
        "--data",
        "train",
        *(["--framing", framing] * bool(framing)),
    )
    shutil.rmtree("train")
    scorer = rlle.Scorer()
    rng = np.random.default_rng(5)
    for spot in ((2, 50), (82, 4), (40, 30)):
        peak, heat = peak_of(scorer, part(rng, spot=spot))
        assert np.abs(peak - np.add(spot, SPOT / 2)).max() <= 1.5 * SPOT
        assert heat.mean() < 0.3 < heat.max() <= 1


def test_a_crop_that_the_user_chose_stays_and_what_it_drops_is_cold(line):
    assert "cropped to 64 x 64" in ok(*line.finetune, "--data", line.train, "--framing", "crop").err
    peak, heat = peak_of(rlle.Scorer(), part(np.random.default_rng(5), spot=(55, 20)))
    assert np.abs(peak - (60, 25)).max() <= SPOT
    assert not heat[:, : heat.shape[1] // 8].any()
    assert ok("finetune", "--data", line.train, *QUICK).json["model"]["preprocessing"]["framing"] == "crop"


def test_every_route_gives_the_same_novelty_and_its_parts_sum_to_it(line):
    scorer = rlle.Scorer(line.model)
    items = [FileItem(str(file), None) for file in sorted(line.spotted.iterdir())]
    streamed = [pair for batch in scorer.explained([FileItem("missing.png", None), *items]) for pair in batch][1:]
    for _ in ("computed", "cached"):
        features = scorer.features(items, "spotted", None)
        extracted = zip(scorer.rows(features), scorer.explain(features), strict=True)
        for (row, explanation), (same_row, same) in zip(streamed, extracted, strict=True):
            assert {each.name for each in explanation.parts} == {"patches", "isolation", "distance"}
            assert sum(each.contribution for each in explanation.parts) == pytest.approx(row.novelty)
            assert same_row.novelty == pytest.approx(row.novelty, rel=1e-2)
            assert same.heat == pytest.approx(explanation.heat, abs=1e-2)


def test_each_training_image_passes_the_backbone_once_and_then_never(line, empty_cache, monkeypatch):
    counts = []
    launch = Extractor._launch
    monkeypatch.setattr(Extractor, "_launch", lambda s, x, padded: counts.append(len(x.pixels)) or launch(s, x, padded))
    for expected in (80, 0):
        counts.clear()
        ok(*line.finetune, "--data", line.train, "--method", "lle")
        assert sum(counts) == expected


def test_a_large_set_is_sampled_for_the_bank_and_all_of_it_calibrates(line, monkeypatch):
    for module in (patches, strangeness):
        monkeypatch.setattr(module, "MOST_KEPT_IMAGES", 30)
    report = ok(*line.finetune, "--data", line.train, "-o", "large").json
    assert report["calibration"]["n"] == 80 - len(report["strays"]) > 75
    assert 28 <= len(load_checkpoint(Path("large")).bank.owners.unique()) <= 30
    assert unknown_share(line.good, "large") <= 0.12 and unknown_share(line.spotted, "large") >= 0.9


def test_shots_of_one_part_do_not_vouch_for_each_other(line):
    Path("d/good").mkdir(parents=True)
    for file in sorted((line.train / "good").iterdir())[:40]:
        image = FileItem(str(file), None).open(load_checkpoint(line.model).classifier.preprocessing.decoding())
        for shot in range(3):
            image.point(lambda value, shot=shot: value + shot).save(f"d/good/part{file.stem[2:]}_{shot}.png")
    ok(*line.finetune, "--data", "d", "--groups", r"part(\d+)", "-o", "shots")
    assert unknown_share(line.good, "shots") <= 0.15


@pytest.mark.parametrize("flags", [[], ["--mode", "joint", "--epochs", 1], ["--members", 2, "--epochs", 1]])
def test_with_several_classes_it_sees_spots_that_fused_misses(line, flags):
    write_parts("d/red", 50, 3)
    write_parts("d/blue", 50, 4, "blue")
    ok(*line.finetune, "--data", "d", "--novelty", "local", "-o", "m", *flags)
    truth = [0] * 100 + [1] * 20
    local, fused = (
        roc_auc_score(truth, [*column("novelty", line.good, "m", *how), *column("novelty", line.spotted, "m", *how)])
        for how in ([], ["--novelty", "fused"])
    )
    assert local > max(0.95, fused)


def test_the_false_alarm_rate_holds_in_half_precision(line):
    half = ["--precision", "bf16"]
    ok(*line.finetune, "--data", line.train, "-o", "m", *half)
    assert unknown_share(line.good, "m", *half) <= 0.12 and unknown_share(line.spotted, "m", *half) >= 0.85


def test_other_models_have_no_bank(model, task):
    assert not [name for name in tensors_of(model) if "bank" in name or "patches" in name or "strangeness" in name]
    assert "needs a bank" in run("score", task.test, "--model", model, "--novelty", "local").error


def test_teach_adds_unknowns_and_then_a_class_without_the_earlier_images(line, empty_cache):
    shutil.copytree(line.train, "train")
    ok(*line.finetune, "--data", "train")
    shutil.rmtree("train")
    shutil.rmtree(empty_cache)
    model = "rlle.safetensors"
    taught = ok("teach", "--unknown", write_parts("bad", 8, 6, "green"))
    assert "Taught unknowns, caught" in taught.err and "images, right" not in taught.err
    report = ok("teach", write_parts("lesson/blue", 30, 7, "blue").parent).json
    assert (report["model"]["classes"], report["model"]["novelty"]) == (["good", "blue"], "local")
    blue = write_parts("blue", 20, 8, "blue")
    assert set(column("label", blue, model)) == {"blue"} and unknown_share(blue, model) <= 0.25
    assert unknown_share(line.good, model) <= 0.15 and unknown_share(line.spotted, model) >= 0.85
    assert unknown_share(write_parts("green", 10, 9, "green"), model) == 1


def test_a_mark_that_is_taught_as_good_stops_being_strange_until_that_is_taken_back(line):
    rng = np.random.default_rng(0)
    for folder in ("good", "fresh"):
        Path(folder).mkdir()
        for number in range(6):
            image = part(rng)
            image.paste((255, 255, 255), (40, 30, 50, 40))
            image.save(f"{folder}/{number}.png")
    ok("teach", "good", "--model", line.model, "-o", "learnt")
    ok("teach", "--unknown", "good", "--model", "learnt", "-o", "undone")
    before, learnt, undone = (load_checkpoint(Path(each)).bank for each in (line.model, "learnt", "undone"))
    assert len(learnt.patches) > len(before.patches) and torch.equal(undone.patches, before.patches)
    assert column("novelty", "fresh", "learnt").mean() < column("novelty", "fresh", line.model).mean() / 2
    assert "has no labels" in run("teach", "fresh", "--model", line.model, "-o", "never").error


def test_the_other_commands_take_it(line):
    given = ["--model", line.model]
    calibrated = ok("calibrate", "--data", line.good, *given, "-o", "again")
    assert calibrated.json["calibration"]["n"] == 100 and "warning" not in calibrated.err
    assert 0.03 <= unknown_share(line.good, "again") <= 0.05
    assert ok("drift", line.good, *given).json["drift"] is False
    assert run("drift", line.spotted, *given).json["drift"] is True
    rows = ok("select", "-n", 3, line.good, line.spotted, *given).rows
    assert [Path(row["path"]).parent for row in rows] == [line.spotted] * 3
    assert Path(ok("review", "-n", 3, line.good, line.spotted, *given).rows[2]["path"]).parent == line.spotted
    baselines = ["--baselines", "all", "--train", line.train]
    report = ok("evaluate", "--data", line.good, "--ood", line.spotted, *given, *baselines, "--html", "p.html").json
    assert report["ood"]["spotted"]["scores"]["novelty"]["auroc"] > 0.95
    table = ok("score", line.spotted, *given, terminal=True).out
    assert "novelty" in table and "confidence" not in table


def test_a_folder_without_subfolders_is_one_class_named_after_it(line):
    shutil.copy(line.model, "rlle.safetensors")
    result = ok("finetune", "--data", f"{line.good}/", "--val", line.train / "good", *QUICK)
    assert result.json["model"]["classes"] == ["good"] and "all taken for good" in result.err
    assert result.json["calibration"]["n"] == 80


def test_own_weights_keep_their_classes_unless_local_is_asked_for(line):
    command = [*line.finetune, "--data", line.good, "--novelty", "local"]
    assert ok(*command).json["model"]["classes"] == ["good"]
    kept = ok(*command, "--unlabelled").json["model"]
    assert (len(kept["classes"]), kept["keeps_layer"], kept["novelty"]) == (3, True, "local")
    assert unknown_share(line.spotted, "rlle.safetensors") >= 0.5


@pytest.mark.parametrize(("name", "are_classes"), [("{0}_{1}.png", True), ("part{1}_exp{2}.png", False)])
def test_words_in_the_names_may_be_classes_and_numbers_are_not(name, are_classes):
    paths = [f"d/{name.format(word, number, len(word))}" for word in ("cat", "mouse") for number in range(4)]
    items = Listed([FileItem(path, None) for path in paths], [])
    for novelty in (None, "local"):
        labelled = with_one_class(items, FinetuneSettings(backbone="resnet18", novelty=novelty), None).training
        assert {item.label for item in labelled} == {None if are_classes and not novelty else Path.cwd().name}


def test_finetune_warns_when_almost_nothing_is_ok(line):
    for seed, name in enumerate("abcd"):
        write_parts(f"d/{name}", 15, seed)
    assert "come out ok, since the model can't tell its classes apart" in ok(*line.finetune, "--data", "d").err
    assert "come out ok" not in line.result.err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--mode", "joint"], "--mode joint needs two or more classes"),
        (["--members", 2], "--members needs two or more classes"),
        (["--novelty", "epistemic"], "needs several classes"),
        (["--novelty", "total"], "needs several classes"),
    ],
)
def test_what_one_class_can_not_do_is_refused(line, no_work, flags, message):
    assert message in run(*line.finetune, "--data", line.train, *flags).error


def test_a_backbone_without_patches_is_refused_before_training(task, no_work):
    flags = ["--mode", "scratch", "--backbone", "mlp", "--novelty", "local"]
    assert "needs a layer that gives a grid" in run("finetune", "--data", task.train, *flags).error


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--float32"]])
def test_onnx_gives_the_same_novelty(line, flags):
    runtime = pytest.importorskip("onnxruntime")
    ok("export", "--model", line.model, "-o", "m.onnx", *flags)
    preprocessing = load_checkpoint(line.model).classifier.preprocessing
    files = [*sorted(line.good.iterdir())[:4], *sorted(line.spotted.iterdir())[:3]]
    pixels = np.stack([preprocessing.crop(FileItem(str(file), None).open(preprocessing.decoding())) for file in files])
    novelty, p_values = runtime.InferenceSession("m.onnx").run(["novelty", "p_value"], {"pixels": pixels})
    rows = rlle.Scorer(line.model).score(files)
    assert novelty == pytest.approx([row.novelty for row in rows], rel=1e-2, abs=0.05)
    assert p_values == pytest.approx([row.p_value for row in rows], abs=0.03)


@pytest.mark.slow
def test_openvino_gives_the_same_novelty(line):
    pytest.importorskip("openvino")
    actual = column("novelty", line.spotted, line.model, "--runtime", "openvino")
    assert actual == pytest.approx(column("novelty", line.spotted, line.model), rel=1e-2, abs=0.05)


@pytest.mark.parametrize(
    "device", [pytest.param("cuda", marks=pytest.mark.cuda), pytest.param("mps", marks=pytest.mark.mps)]
)
def test_it_trains_learns_and_scores_on_an_accelerator(line, device):
    on_device = ["--device", device]
    assert ok(*line.finetune, "--data", line.train, "-o", "m", *on_device).json["model"]["novelty"] == "local"
    ok("teach", write_parts("good", 5, 6), "--model", "m", *on_device)
    assert unknown_share(line.good, "m", *on_device) <= 0.15 and unknown_share(line.spotted, "m", *on_device) >= 0.85
