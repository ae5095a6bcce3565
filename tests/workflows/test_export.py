import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import COLOURS, ok, picture, run, write_classes
from PIL import Image, ImageOps

import rlle
from rlle.checkpoints.storage import load_checkpoint, save_checkpoint
from rlle.data.images.preprocessing import Preprocessing
from rlle.inference.onnx import export
from rlle.inference.onnx.graph import import_extra

DOCS = Path(__file__).parents[2] / "docs"
SCRIPT = (DOCS / "export.md").read_text().partition("```python\n")[2].partition("```")[0]
NUMBERS = ("total", "aleatoric", "epistemic", "novelty")


def session(path):
    return import_extra("onnxruntime", extra="onnx", purpose="This test").InferenceSession(path)


def outputs_for(path, model, rows):
    crop, graph = rlle.load(model).preprocessing.crop, session(path)
    pixels = np.stack([crop(Image.open(row.path)) for row in rows])
    return dict(zip((each.name for each in graph.get_outputs()), graph.run(None, {"pixels": pixels}), strict=True))


@pytest.fixture(scope="module")
def exported(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "model.onnx"
    assert ok("export", "--model", model, "-o", path).out == ""
    return path


def test_the_file_gives_the_rows_of_score(task, model, exported):
    rows = list(rlle.score(task.test, task.strange, model=model))
    outputs = outputs_for(exported, model, rows)
    for name in NUMBERS:
        assert outputs[name] == pytest.approx(
            [getattr(row, name) for row in rows], rel=5e-3, abs=1e-3 * (name == "novelty")
        )
    assert outputs["probabilities"].max(1) == pytest.approx([row.confidence for row in rows], abs=1e-4)
    assert outputs["p_value"] == pytest.approx([row.p_value for row in rows])
    described = {key: json.loads(text) for key, text in session(exported).get_modelmeta().custom_metadata_map.items()}
    inside = outputs["probabilities"] >= described["label_set"]["least_probability"]
    inside[range(len(rows)), outputs["probabilities"].argmax(1)] = True
    assert [set(np.array(described["classes"])[each]) for each in inside] == [set(row.label_set) for row in rows]
    assert described["preprocessing"] == rlle.info(model)["preprocessing"]
    assert [file.name for file in exported.parent.iterdir()] == ["model.onnx"]
    assert b"site-packages" not in exported.read_bytes()


def test_the_documented_script_needs_no_torch(task, model, exported):
    rows = [next(rlle.score(path, model=model)) for path in (task.test / "red" / "000.png", task.strange / "000.png")]
    finished = subprocess.run(
        [sys.executable, "-c", f"import sys; sys.modules['torch'] = None\n{SCRIPT}", *(row.path for row in rows)],
        cwd=exported.parent,
        env=os.environ | {"ORT_DISABLE_TELEMETRY": "1"},
        capture_output=True,
        text=True,
        check=True,
    )
    assert finished.stdout.splitlines() == [f"{row.path} {row.label} {row.verdict}" for row in rows]


@pytest.mark.parametrize(
    "steps",
    [
        {"resize": 36, "floor_crop": True},
        {"resize": (32, 32)},
        {"resize": (36, 36), "framing": "pad", "fill": (9, 99, 199)},
        {"resize": (36, 40), "framing": "crop"},
        {"resize": 27, "fill": (0, 0, 0)},
        {"resize": 36, "longest": 1.25},
        {"resize": (36, 40), "framing": "crop", "longest": 1.0},
    ],
)
def test_the_documented_script_frames_pictures_as_score_does(steps):
    preprocessing = Preprocessing(size=(32, 32), interpolation="bicubic", mean=(0, 0, 0), std=(1, 1, 1), **steps)
    names = {"about": {"preprocessing": preprocessing.described()}, "np": np, "Image": Image, "ImageOps": ImageOps}
    exec(SCRIPT[SCRIPT.index("def pixels_of") : SCRIPT.index("paths = ")], names)
    for size in ((61, 40), (40, 77)):
        (image := picture((128, 128, 128), np.random.default_rng(0), size)).save("a.png")
        assert np.abs(names["pixels_of"]("a.png").astype(int) - preprocessing.crop(image)).max() <= 1


@pytest.mark.slow
def test_saturated_heads_keep_their_tiny_disagreement_without_a_calibration(task, model):
    checkpoint = load_checkpoint(model)
    with torch.no_grad():
        for parameter in checkpoint.classifier.heads.parameters():
            parameter.mul_(20)
    save_checkpoint(
        replace(checkpoint, novelty="epistemic", calibration=None, landmarks=None, stored_table=None), Path("sure")
    )
    rlle.export("sure.onnx", model="sure")
    rows = list(rlle.score(task.test, model="sure"))
    outputs = outputs_for("sure.onnx", "sure", rows)
    assert 0 < min(row.epistemic for row in rows) < 1e-30
    assert outputs["epistemic"] == pytest.approx([row.epistemic for row in rows], rel=0.01, abs=0)
    assert "p_value" not in outputs


def assert_tensorrt_has_its_types(path):
    """TensorRT has no float64, and takes uint8 only as an input that is cast at once."""
    onnx = import_extra("onnx", extra="onnx", purpose="This test")
    graph, types = onnx.shape_inference.infer_shapes(onnx.load(path)).graph, onnx.TensorProto
    used = {each.type.tensor_type.elem_type for each in (*graph.value_info, *graph.output)}
    assert used | {each.data_type for each in graph.initializer} <= {types.FLOAT, types.INT64, types.BOOL}
    assert {node.op_type for node in graph.node if "pixels" in node.input} - {"Shape"} == {"Cast"}


@pytest.mark.slow
def test_the_float32_file_has_tensorrts_types_and_scores_like_the_float64_one(task, model, exported):
    ok("export", "--model", model, "-o", "single.onnx", "--float32")
    assert_tensorrt_has_its_types("single.onnx")
    rows = list(rlle.score(task.test, task.strange, model=model))
    single, double = (outputs_for(path, model, rows) for path in ("single.onnx", exported))
    for name in double:
        assert single[name] == pytest.approx(double[name], rel=2e-3, abs=1e-3 * (name == "novelty") + 1e-30), name


@pytest.mark.slow
@pytest.mark.parametrize("novelty", ["fused", "epistemic"])
def test_float32_ranks_images_whose_disagreement_it_cannot_hold(task, model, novelty):
    checkpoint = load_checkpoint(model)
    with torch.no_grad():
        for parameter in checkpoint.classifier.heads.parameters():
            parameter.mul_(40)
    save_checkpoint(checkpoint, Path("sure"))
    rlle.calibrate(write_classes(Path("held"), dict.fromkeys(COLOURS, 60), 7), model="sure", novelty=novelty)
    rlle.export("sure.onnx", model="sure", float32=True)
    assert_tensorrt_has_its_types("sure.onnx")
    rows = list(rlle.score(task.test, task.strange, model="sure"))
    assert sum(row.epistemic < 1e-50 for row in rows) > 10
    outputs = outputs_for("sure.onnx", "sure", rows)
    assert outputs["p_value"] == pytest.approx([row.p_value for row in rows], abs=0.006)  # One rank of 180.


@pytest.mark.slow
def test_a_graph_that_scores_otherwise_is_not_written(model, monkeypatch):
    monkeypatch.setattr(export, "_log1p", lambda x: x)
    assert "is off by" in run("export", "--model", model, "-o", "wrong.onnx", expect=4).err
    assert not list(Path().iterdir())


def test_the_checkpoint_is_no_output_and_a_missing_extra_is_named(task, model, monkeypatch):
    assert "already uses that file" in run("export", "--model", model, "-o", model).error
    for module in ("onnxscript", "openvino"):
        monkeypatch.setitem(sys.modules, module, None)
    assert "pip install onnx onnxscript onnxruntime" in run("export", "--model", model, "-o", "m.onnx").error
    assert "'openvino' extra" in run("score", task.test, "--model", model, "--runtime", "openvino").error


@pytest.mark.slow
def test_openvino_scores_alike_from_its_cache_and_from_a_damaged_one(task, model, empty_cache):
    command = ["score", task.test, task.strange, "--model", model]
    expected, first = ok(*command).rows, ok(*command, "--runtime", "openvino")
    assert [row["verdict"] for row in first.rows] == [row["verdict"] for row in expected]
    assert [row["novelty"] for row in first.rows] == pytest.approx([row["novelty"] for row in expected], abs=0.01)
    again = ok(*command, "--runtime", "openvino")
    assert "Compiling" in first.err and "Compiling" not in again.err and again.out == first.out
    (blob,) = empty_cache.rglob("*.blob")
    blob.write_bytes(blob.read_bytes()[:-400] + bytes(400))
    mended = ok(*command, "--runtime", "openvino")
    assert "Compiling" in mended.err and mended.out == first.out
    assert "runs on the CPU" in run(*command, "--runtime", "openvino", "--device", "cuda").error

    # OpenVINO installs a signal stack, which must outlive the scoring.
    script = (
        "import gc, rlle, signal, sys; list(rlle.score(sys.argv[1], model=sys.argv[2], runtime='openvino', "
        "precision='fp32')); gc.collect(); signal.signal(15, lambda *_: sys.exit(7)); signal.raise_signal(15)"
    )
    assert subprocess.run([sys.executable, "-c", script, task.strange, model]).returncode == 7
