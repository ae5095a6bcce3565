"""Every command in turn on an accelerator, with the two real architectures that the README names."""

from pathlib import Path

import numpy as np
import pytest
import timm
import torchvision
from helpers import COLOURS, ok, tensors_of, write_classes, write_strange
from PIL import Image
from safetensors.torch import save_file
from server_helpers import served

import rlle
from rlle.inference.onnx.graph import import_extra
from rlle.models.backbones import converted


def dinov2_small(monkeypatch):
    """The default backbone, with random weights in place of the download."""
    network = timm.create_model("vit_small_patch14_dinov2", img_size=28, init_values=0.1)
    save_file(network.state_dict(), "dinov2.safetensors")
    monkeypatch.setattr(converted, "pinned_file", lambda *_: Path("dinov2.safetensors"))
    return ["--image-size", 28], "patch_embed.proj.weight", network.patch_embed.proj.weight.detach().clone()


def vit_b_16(_):
    network = torchvision.models.vit_b_16(image_size=32)
    save_file(network.state_dict(), "vit.safetensors")
    flags = ["--backbone", "vit_b_16", "--weights", "vit.safetensors", "--image-size", 32]
    return flags, "conv_proj.weight", network.conv_proj.weight.detach()


def column(rows, name):
    return [row[name] for row in rows]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("device", "backbone", "precision"),
    [
        pytest.param("cuda", dinov2_small, "auto", marks=pytest.mark.cuda),
        # A CPU without bfloat16 would take many minutes over this network in it.
        pytest.param("cuda", vit_b_16, "fp32", marks=pytest.mark.cuda),
        pytest.param("mps", dinov2_small, "auto", marks=pytest.mark.mps),
    ],
)
def test_the_main_job(device, backbone, precision, monkeypatch, empty_cache):
    flags, first_layer, weight_before = backbone(monkeypatch)
    write_classes(Path("train"), dict.fromkeys(COLOURS, 8), seed=1)
    write_classes(Path("val"), dict.fromkeys(COLOURS, 7), seed=2)
    write_classes(Path("test"), dict.fromkeys(COLOURS, 3), seed=3)
    write_strange(Path("strange"), 6, seed=4)
    running = ["--precision", precision, "--batch-size", 12]

    brief = ["--epochs", 1, "--head-steps", 100, "--repulsion-images", 6]
    trained = ok("finetune", *flags, "--data", "train", "--val", "val", *brief, *running).json
    assert trained["environment"]["device"] == device
    assert trained["model"]["training"]["settings"]["mode"] == "joint"
    (weight,) = (tensor for name, tensor in tensors_of("rlle.safetensors").items() if name.endswith(first_layer))
    assert 0 < (weight - weight_before).abs().max() < 1e-3

    report = ok("evaluate", "--data", "test", "--ood", "strange", *running).json
    assert report["environment"]["device"] == device
    assert report["in_distribution"]["accuracy"] == 1
    assert report["ood"]["strange"]["scores"]["novelty"]["auroc"] > 0.9

    rows = ok("score", "test", *running).rows
    on_cpu = ok("score", "test", "--device", "cpu", "--precision", "fp32").rows
    assert column(rows, "label") == [Path(path).parent.name for path in column(rows, "path")]
    assert column(rows, "confidence") == pytest.approx(column(on_cpu, "confidence"), abs=0.02)

    picks = rlle.review("strange", n=3, precision=precision, batch_size=12)
    assert Path("review.html").read_text().count("data:image/") >= 3

    Path("labels.csv").write_text("path,label\n" + "".join(f"{row.path},unknown\n" for row in picks))
    ok("teach", "labels.csv", *running)
    assert rlle.info()["training"]["unknown"] == 3
    taught = ok("score", "test", *running).rows

    paths = list(map(Path, column(taught, "path")))
    with served(precision=precision, batch_size=12) as client:
        answers = client.form(paths).json()
    assert column(answers, "label") == column(taught, "label")
    assert column(answers, "confidence") == pytest.approx(column(taught, "confidence"), abs=0.02)

    ok("export", "-o", "model.onnx")
    session = import_extra("onnxruntime", extra="onnx", purpose="This test").InferenceSession("model.onnx")
    crop = rlle.load().preprocessing.crop
    (probabilities,) = session.run(["probabilities"], {"pixels": np.stack([crop(Image.open(path)) for path in paths])})
    assert probabilities.max(1).tolist() == pytest.approx(column(taught, "confidence"), abs=0.02)
