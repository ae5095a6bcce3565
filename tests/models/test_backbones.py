import argparse
import hashlib
import io
import sys
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
from helpers import COLOURS, SIDE, TINY, enliven, ok, picture, run, serving, tensors_of, tiny_network, write_classes
from PIL import Image
from safetensors.torch import save_file

import rlle
from rlle.models.backbones import bare_names, converted, torchvision_family
from rlle.runtime.downloads import download_path

PHOTO = picture(COLOURS["red"], np.random.default_rng(0), (301, 240))


def mean_logits(inputs, path=None):
    with torch.no_grad():
        return rlle.load(path)(inputs).mean(1)


def assert_same_pixels(ours, theirs, std=0.22):
    assert (ours - theirs).abs().max() * std * 255 < 1.3  # Rounding to whole grey levels, and no more.


@pytest.mark.parametrize("name", ["resnet18", "mnasnet0_5", "googlenet"])
def test_torchvision_model_keeps_its_logits_and_preprocessing(name):
    extra = {"transform_input": True, "init_weights": False} if name == "googlenet" else {}
    network = enliven(torchvision.models.get_model(name, num_classes=4, **extra), 64)
    torch.save(network.state_dict(), "own.pth")
    ok("attach", "--backbone", f"torchvision:{name}", "--weights", "own.pth")
    inputs = torchvision.models.get_model_weights(name).DEFAULT.transforms()(PHOTO)[None]
    torch.testing.assert_close(mean_logits(inputs), network(inputs), atol=1e-4, rtol=1e-4)
    assert_same_pixels(rlle.load().preprocess(PHOTO), inputs[0])


def test_timm_folder_keeps_its_logits_preprocessing_and_class_names():
    network = tiny_network()
    config = {"label_names": ["a", "b", "c"]}
    timm.models._hub.save_for_hf(network, "saved", model_config=config, safe_serialization=True)
    ok("attach", "--backbone", "local-dir:saved")
    inputs = timm.data.create_transform(**timm.data.resolve_model_data_config(network))(PHOTO)[None]
    torch.testing.assert_close(mean_logits(inputs), network(inputs))
    assert_same_pixels(rlle.load().preprocess(PHOTO), inputs[0])
    assert rlle.info()["classes"] == ["a", "b", "c"]


@pytest.mark.parametrize("kind", ["vit", "resnet"])
def test_transformers_model_keeps_its_logits_preprocessing_and_class_names(kind):
    transformers = pytest.importorskip("transformers")
    labels = {"id2label": {0: "a", 1: "b", 2: "c"}}
    if kind == "vit":
        sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
        config = transformers.ViTConfig(image_size=32, patch_size=8, **sizes, **labels)
        processor = transformers.ViTImageProcessor(size={"height": 32, "width": 32})
    else:
        config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], **labels)
        processor = transformers.ConvNextImageProcessor(size={"shortest_edge": 56}, crop_pct=0.875)
    network = enliven(transformers.AutoModelForImageClassification.from_config(config))
    network.save_pretrained("saved")
    processor.save_pretrained("saved")
    torch.save({f"module.{name}": tensor for name, tensor in network.state_dict().items()}, "own.pt")
    inputs = processor(PHOTO, return_tensors="pt")["pixel_values"]

    for weights in (["--weights", "own.pt"], []):
        ok("attach", "--backbone", "hf:saved", *weights)
        torch.testing.assert_close(mean_logits(inputs), network(inputs).logits)
    assert_same_pixels(rlle.load().preprocess(PHOTO), inputs[0], std=0.4)
    assert rlle.info()["classes"] == ["a", "b", "c"]


def test_transformers_backbone_without_a_classifier_needs_finetuning_and_takes_it(task):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    network = transformers.ViTModel(transformers.ViTConfig(image_size=32, patch_size=8, **sizes), False).eval()
    network.save_pretrained("saved")
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained("saved")
    assert "no classifier" in run("attach", "--backbone", "hf:saved").error
    command = ["finetune", "--backbone", "hf:saved", "--data", task.train, "--method", "lle", "--head-steps", 100]
    command += ["--head-lr", 0.01]
    ok(*command)
    inputs = torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(rlle.load().features(inputs), network(inputs).last_hidden_state[:, 0])
    assert ok(*command, "--mode", "joint", "--epochs", 1).json["calibration"]["accuracy"] > 0.9


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    monkeypatch.delitem(sys.modules, "rlle.models.backbones.transformers_family", raising=False)
    assert "pip install transformers" in run("attach", "--backbone", "hf:facebook/dinov2-small").error


def prefixed(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


SAVERS = {
    "plain": lambda state: state,
    "ddp": lambda state: prefixed("module.", state),
    "compiled": lambda state: prefixed("_orig_mod.", state),
    "compiled ddp": lambda state: {"model": prefixed("module._orig_mod.", state), "epoch": 3},
    "tutorial": lambda state: {"model_state_dict": state, "optimizer_state_dict": {}, "best": np.float64(0.9)},
    "timm": lambda state: {"state_dict": state, "arch": "x", "args": argparse.Namespace(lr=1, out=Path("x"))},
    "lightning": lambda state: {"state_dict": prefixed("net.", state), "pytorch-lightning_version": "2.5"},
    "half": lambda state: {name: tensor.bfloat16() for name, tensor in state.items()},
}


@pytest.mark.parametrize("saver", SAVERS)
def test_own_weights_load_as_trainers_save_them(saver):
    network = tiny_network(classes=7).bfloat16().float()
    torch.save(SAVERS[saver](network.state_dict()), "own.ckpt")
    ok("attach", "--backbone", TINY, "--weights", "own.ckpt")
    inputs = torch.randn(2, 3, SIDE, SIDE)
    torch.testing.assert_close(mean_logits(inputs), network(inputs))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("bn1.weight"), "1 missing (bn1.weight)"),
        (lambda state: state.update(extra=torch.ones(1)), "1 surplus (extra)"),
        (lambda state: state.update({"bn1.bias": torch.ones(1)}), "1 of another shape (bn1.bias)"),
    ],
)
def test_weights_that_do_not_fit_are_refused(change, message):
    state = tiny_network().state_dict()
    change(state)
    save_file(state, "own.safetensors")
    assert message in run("attach", "--backbone", TINY, "--weights", "own.safetensors").error


def test_own_weights_without_a_classifier_can_be_finetuned(task):
    save_file({k: v for k, v in tensors_of(task.weights).items() if not k.startswith("fc.")}, "own.safetensors")
    assert "no classifier" in run("attach", "--backbone", TINY, "--weights", "own.safetensors").error
    ok(*task.finetune, "--weights", "own.safetensors", "--head-lr", 0.01)
    assert ok("evaluate", "--data", task.test).json["in_distribution"]["accuracy"] > 0.9


def test_a_pickle_that_would_run_code_is_refused():
    class Touch:
        def __reduce__(self):
            return Path.touch, (Path("ran"),)

    torch.save({"state_dict": Touch()}, "own.pt")
    assert "could run code" in run("attach", "--backbone", TINY, "--weights", "own.pt").error
    assert not Path("ran").exists()


def test_preprocessing_can_be_overridden_and_is_stored(task):
    ok("attach", *task.backbone, "--mean", "0.1,0.2,0.3", "--std", "0.5")
    inputs = rlle.load().preprocess(Image.new("RGB", (90, 70), (255, 255, 0)))
    torch.testing.assert_close(inputs, torch.tensor([1.8, 1.6, -0.6])[:, None, None].expand(3, SIDE, SIDE))


@pytest.fixture
def resnet18(empty_cache):
    """Place made-up weights where a download of timm's `resnet18.TAG` would go."""
    network = enliven(timm.create_model("resnet18"))

    def place(tag):
        path = download_path(f"timm--resnet18.{tag}", "model.safetensors")
        path.parent.mkdir(parents=True)
        save_file(network.state_dict(), path)

    network.place = place
    return network


def test_a_bare_name_takes_torchvisions_weights_first(resnet18, mirror, monkeypatch):
    buffer = io.BytesIO()
    torch.save(resnet18.state_dict(), buffer)
    name = f"resnet18-{hashlib.sha256(buffer.getvalue()).hexdigest()[:8]}.pth"
    monkeypatch.setattr(torchvision.models.ResNet18_Weights.DEFAULT.value, "url", f"https://origin.invalid/{name}")
    resnet18.place("tv_in1k")
    with serving(lambda request: request.reply(buffer.getvalue())) as server:
        mirror(server.url)
        ok("attach", "--backbone", "resnet18")
        ok("attach", "--backbone", "resnet18")
    assert server.requests == [f"/origin.invalid/{name}"]
    assert rlle.info()["backbone"]["loaded"] == "torchvision:resnet18.IMAGENET1K_V1"
    inputs = torch.randn(1, 3, 64, 64)
    torch.testing.assert_close(mean_logits(inputs), resnet18(inputs))


@pytest.mark.usefixtures("small_timm_networks")
def test_a_dead_server_leads_to_the_announced_fallbacks(resnet18, mirror, dead_server, task):
    mirror(dead_server)
    resnet18.place("a1_in1k")
    flags = ["--data", task.test, "--repulsion", "textures", "--image-size", SIDE, "--epochs", 1]
    result = ok("finetune", "--backbone", "resnet18", *flags, "--repulsion-images", 8, "--head-steps", 5)
    assert "warning: Using resnet18.a1_in1k in place of torchvision's resnet18" in result.err
    assert "warning: Using generated textures in place of" in result.err
    assert result.json["model"]["backbone"]["loaded"] == "timm:resnet18.a1_in1k"
    assert result.json["model"]["preprocessing"]["interpolation"] == "bicubic"
    assert result.json["model"]["training"]["repulsion"] == {"generated": 8}


@pytest.mark.usefixtures("small_timm_networks")
def test_the_identical_copy_beats_other_weights(resnet18):
    resnet18.place("a1_in1k")
    resnet18.place("tv_in1k")
    assert "warning" not in ok("attach", "--backbone", "resnet18").err
    assert rlle.info()["backbone"]["loaded"] == "timm:resnet18.tv_in1k"


def test_pinned_names_never_fall_back_and_random_weights_are_no_fallback(resnet18, task, monkeypatch):
    monkeypatch.setenv("RLLE_DOWNLOAD", "none")
    assert "No weights for resnet18" in run("attach", "--backbone", "resnet18", expect=4).err
    resnet18.place("a1_in1k")
    assert "save it as" in run("attach", "--backbone", "torchvision:resnet18", expect=4).err
    assert "save it as" in run("attach", "--backbone", "resnet18.tv_in1k", expect=4).err
    assert "dtd-r1.0.1.tar.gz" in run(*task.finetune, "--repulsion", "dtd", expect=4).err
    assert not Path("rlle.safetensors").exists()


def test_every_stand_in_is_a_real_imagenet_classifier():
    for name in bare_names.TIMM_NAMES:
        assert name in torchvision_family.names()
        assert timm.get_pretrained_cfg(next(bare_names.hub_copies(name))[0]).num_classes == 1000
    assert [copy for copy, _ in bare_names.hub_copies("resnet50")] == ["resnet50.tv2_in1k", "resnet50.a1_in1k"]


@pytest.mark.hub
@pytest.mark.slow
def test_the_converted_vit_gives_transformers_own_logits(published):
    transformers = pytest.importorskip("transformers")
    folder = published(converted.GOOGLE_VIT).parent
    for name in ("config.json", "preprocessor_config.json"):
        published(converted.GOOGLE_VIT, name)
    assert "pretrained on ImageNet-21k" in ok("attach", "--backbone", "vit_b_16").err
    inputs = transformers.AutoImageProcessor.from_pretrained(folder)(PHOTO, return_tensors="pt")["pixel_values"]
    classifier = rlle.load()
    with torch.no_grad():
        expected = transformers.ViTForImageClassification.from_pretrained(folder)(inputs).logits
        torch.testing.assert_close(classifier(inputs).mean(1), expected, atol=1e-4, rtol=1e-4)
    assert_same_pixels(classifier.preprocess(PHOTO), inputs[0], std=0.5)


@pytest.mark.hub
@pytest.mark.slow
def test_the_default_backbone_gives_transformers_own_tokens_and_needs_no_flag(published):
    transformers = pytest.importorskip("transformers")
    for name in ("model.safetensors", "config.json", "preprocessor_config.json"):
        folder = published("facebook/dinov2-small", name).parent
    command = ["finetune", "--data", write_classes(Path("d"), {"red": 3, "blue": 3}, 0), "--method", "lle"]
    assert ok(*command).json["model"]["backbone"]["loaded"] == "hf:facebook/dinov2-small"
    assert "Continuing rlle.safetensors. To start afresh" in ok(*command).err
    # A longer one would be squashed, and a crop that starts at half a pixel would be rounded the other way.
    photo = PHOTO.crop((0, 0, 285, 240))
    inputs = transformers.AutoImageProcessor.from_pretrained(folder)(photo, return_tensors="pt")["pixel_values"]
    classifier, theirs = rlle.load(), transformers.Dinov2Model.from_pretrained(folder)
    with torch.no_grad():
        output = theirs(inputs, output_hidden_states=True)
        expected = torch.cat([output.pooler_output, theirs.layernorm(output.hidden_states[9])[:, 1:].mean(1)], dim=1)
        torch.testing.assert_close(classifier.features(inputs), expected, atol=1e-3, rtol=1e-3)
    assert_same_pixels(classifier.preprocess(photo), inputs[0], std=0.224)


@pytest.mark.hub
def test_a_published_resnet_scores_as_in_timms_own_loop(published):
    overlay = {"file": published("timm/resnet18.a1_in1k")}
    network = timm.create_model("resnet18.a1_in1k", pretrained=True, pretrained_cfg_overlay=overlay).eval()
    PHOTO.save("photo.png")
    ok("attach", "--backbone", "resnet18.a1_in1k")
    (row,) = ok("score", "photo.png").rows
    inputs = timm.data.create_transform(**timm.data.resolve_model_data_config(network))(PHOTO)[None]
    confidence, index = network(inputs).softmax(1)[0].max(0)
    assert row["label"] == torchvision_family.imagenet_classes()[index]
    assert row["confidence"] == pytest.approx(confidence.item(), rel=0.01)
