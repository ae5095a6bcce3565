"""Networks that people trained themselves: their heads, their files, their framing and the order of their classes."""

import json
import pathlib
import re
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
from helpers import COLOURS, SIDE, TINY, enliven, ok, picture, run, tiny_network
from PIL import Image
from safetensors.torch import save_file
from torch import nn
from torchvision import transforms

import rlle

ATTACH = ["attach", "--backbone", TINY, "--image-size", SIDE, "--weights"]
WIDTH = tiny_network().num_features
NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (45, 71, 3), np.uint8))


@torch.no_grad()
def assert_same_logits(network, side=SIDE):
    inputs = torch.randn(2, 3, side, side)
    torch.testing.assert_close(rlle.load()(inputs).mean(1), network(inputs), atol=1e-4, rtol=1e-4)


def with_head(*layers):
    network = tiny_network()
    network.fc = nn.Sequential(*layers)
    return enliven(network)


HEADS = {
    "dropout": lambda: [nn.Dropout(), nn.Linear(WIDTH, 4)],
    "no bias": lambda: [nn.Dropout(), nn.Linear(WIDTH, 4, bias=False)],
    "norm": lambda: [nn.BatchNorm1d(WIDTH), nn.Dropout(), nn.Linear(WIDTH, 4)],
    "two linear": lambda: [nn.Linear(WIDTH, 8), nn.Linear(8, 4)],
    "hidden": lambda: [nn.Linear(WIDTH, 8), nn.ReLU(), nn.Dropout(), nn.Linear(8, 4)],
    "hidden norm": lambda: [nn.Linear(WIDTH, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 4)],
}


@pytest.mark.parametrize("head", HEADS)
def test_any_head_that_the_tensors_describe_keeps_its_logits(head):
    network = with_head(*HEADS[head]())
    save_file(network.state_dict(), "own")
    notes = ok(*ATTACH, "own").err
    assert ("assumes ReLU" in notes, "has no bias" in notes) == (head.startswith("hidden"), head == "no bias")
    assert_same_logits(network)


def test_a_network_with_hidden_layers_gets_verdicts_and_keeps_its_confidence(task):
    network = with_head(*HEADS["hidden norm"]())
    save_file(network.state_dict(), "own")
    ok(*task.finetune, "--weights", "own", "--unlabelled", "--head-steps", 5)
    rows, classifier = ok("score", task.test).rows, rlle.load()
    confidence = network(torch.stack([classifier.preprocess(row["path"]) for row in rows])).softmax(1).amax(1)
    assert [row["confidence"] for row in rows] == pytest.approx(confidence.tolist(), abs=1e-3)
    assert all(row["verdict"] for row in rows)


@pytest.mark.parametrize("whole", [False, True])
def test_a_classifier_that_is_a_sequence_may_be_replaced_in_part_or_whole(whole):
    network = torchvision.models.mobilenet_v3_small()
    if whole:
        network.classifier = nn.Linear(576, 4)
    else:
        network.classifier[3] = nn.Sequential(nn.Dropout(), nn.Linear(1024, 4))
    torch.save(enliven(network).state_dict(), "own")
    ok("attach", "--backbone", "torchvision:mobilenet_v3_small", "--weights", "own", "--image-size", SIDE)
    assert_same_logits(network)


@pytest.mark.parametrize("numbered", [False, True])
def test_a_head_beside_the_backbone_is_found(numbered):
    backbone = tiny_network()
    backbone.reset_classifier(0)
    parts = {"backbone": nn.Sequential(*backbone.children()) if numbered else backbone, "head": nn.Linear(WIDTH, 4)}
    torch.save(nn.ModuleDict(parts).state_dict(), "own")
    ok(*ATTACH, "own")
    assert_same_logits(nn.Sequential(*parts.values()))


def test_one_logit_becomes_two_classes_with_the_sigmoids_probability():
    network, inputs = tiny_network(classes=1), torch.randn(4, 3, SIDE, SIDE)
    save_file(network.state_dict(), "own")
    Path("names.json").write_text('{"faulty": 1, "good": 0}')
    ok(*ATTACH, "own", "--classes", "names.json")
    assert rlle.info()["classes"] == ["good", "faulty"]
    torch.testing.assert_close(rlle.load()(inputs).mean(1).softmax(1)[:, 1], network(inputs)[:, 0].sigmoid())


def test_a_network_of_one_channel_sees_the_grey_picture():
    network = timm.create_model("test_resnet", num_classes=3, in_chans=1).eval()
    network.load_state_dict(
        {name: each[:, :1] if name == "conv1.0.weight" else each for name, each in tiny_network().state_dict().items()}
    )
    save_file({name: each.contiguous() for name, each in network.state_dict().items()}, "own")
    ok(*ATTACH, "own", "--mean", 0.4, "--std", 0.25, "--framing", "squash")
    image = picture(COLOURS["red"], np.random.default_rng(0), (SIDE, SIDE))
    grey = transforms.Grayscale()(transforms.ToTensor()(image))
    classifier = rlle.load()
    logits = classifier(classifier.preprocess(image)[None]).mean(1)
    torch.testing.assert_close(logits, network((grey[None] - 0.4) / 0.25), atol=2e-3, rtol=0)
    assert "give --mean as one number" in run(*ATTACH, "own", "--mean", "0.1,0.2,0.3").error


def test_a_head_that_does_not_fit_is_named_and_can_be_replaced(task):
    state = {name: each for name, each in tiny_network().state_dict().items() if not name.startswith("fc.")}
    save_file(state | nn.Linear(WIDTH + 5, 3).state_dict(prefix="fc.1."), "own")
    assert f"fc.1 takes {WIDTH + 5} values, and the backbone gives {WIDTH}" in run(*ATTACH, "own").error
    assert ok(*task.finetune, "--weights", "own", "--head-lr", 0.01).json["calibration"]["accuracy"] > 0.9


def test_a_missing_backbone_tensor_is_an_error_beside_any_head():
    state = with_head(*HEADS["dropout"]()).state_dict()
    del state["layer1.0.conv1.weight"]
    save_file(state, "own")
    assert "1 missing (layer1.0.conv1.weight)" in run(*ATTACH, "own").error


def test_a_lightning_modules_loss_and_metrics_are_left_out():
    network = tiny_network()
    module = nn.ModuleDict({"model": network, "criterion": nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 4.0]))})
    torch.save({"state_dict": module.state_dict() | {"val_acc.tp": torch.ones(3)}, "epoch": 3}, "own")
    assert "warning" not in ok(*ATTACH, "own").err
    assert_same_logits(network)
    torch.save(nn.ModuleDict({"model": network, "ce": module["criterion"]}).state_dict(), "own")
    assert "belong to no layer: ce.weight" in ok(*ATTACH, "own").err
    assert_same_logits(network)


def test_a_bare_name_takes_weights_from_either_library():
    network = enliven(timm.create_model("efficientnet_b0", num_classes=3))
    save_file(network.state_dict(), "own")
    ok("attach", "--backbone", "efficientnet_b0", "--weights", "own", "--image-size", SIDE)
    assert_same_logits(network)


@pytest.mark.parametrize("zipped", [True, False])
def test_other_objects_beside_the_weights_are_skipped(zipped):
    network = tiny_network()
    extras = {
        "best": np.float32(0.9),
        "counts": np.arange(6).reshape(2, 3),
        "random": np.random.RandomState(0).get_state(),
    }
    torch.save({"model": network.state_dict(), **extras}, "own", _use_new_zipfile_serialization=zipped)
    ok(*ATTACH, "own")
    assert_same_logits(network)


@pytest.mark.parametrize("path_class", [b"pathlib\nWindowsPath", b"pathlib._local\nPosixPath"])
def test_a_file_from_another_platform_python_and_numpy_loads(path_class):
    network, here = tiny_network(), f"{pathlib.PurePosixPath.__module__}\nPurePosixPath".encode()
    torch.save({"state_dict": network.state_dict(), "out": pathlib.PurePosixPath("a"), "best": np.float64(1)}, "new")
    with zipfile.ZipFile("new") as new, zipfile.ZipFile("own", "w") as other:
        for name in new.namelist():
            content = new.read(name)
            if name.endswith("data.pkl"):
                assert here in content
                content = content.replace(here, path_class).replace(b"numpy._core.", b"numpy.core.")
            other.writestr(name, content)
    ok(*ATTACH, "own")
    assert_same_logits(network)


@pytest.mark.parametrize("nested", [True, False])
def test_of_several_sets_of_weights_the_one_taken_is_named_and_another_can_be_chosen(nested):
    networks = nn.ModuleDict({"model": tiny_network(seed=1), "model_ema": tiny_network(seed=2)})
    apart = {name: network.state_dict() for name, network in networks.items()}
    torch.save(apart if nested else {"state_dict": networks.state_dict()}, "own")
    assert "Using 'model', and not 'model_ema'" in ok(*ATTACH, "own").err
    assert_same_logits(networks["model"])
    ok(*ATTACH, "own:model_ema")
    assert_same_logits(networks["model_ema"])
    assert "no weights under 'best'" in run(*ATTACH, "own:best").error


def test_torchs_own_moving_average_loads():
    network = tiny_network()
    torch.save(torch.optim.swa_utils.AveragedModel(network).state_dict(), "own")
    ok(*ATTACH, "own")
    assert_same_logits(network)


def test_a_whole_module_is_refused_with_the_way_to_save_its_weights():
    torch.save(tiny_network(), "own")
    assert "torch.save(model.state_dict(), FILE)" in run(*ATTACH, "own").error


NEAREST = transforms.InterpolationMode.NEAREST
FRAMINGS = {
    "--framing squash --interpolation bilinear": [transforms.Resize((SIDE, SIDE))],
    "--framing squash --interpolation nearest": [transforms.Resize((SIDE, SIDE), NEAREST)],
    "--framing squash --resize 40 --interpolation bilinear": [transforms.Resize((40, 40)), transforms.CenterCrop(SIDE)],
    "--resize 40 --interpolation bilinear": [transforms.Resize(40), transforms.CenterCrop(SIDE)],
    "--framing pad --interpolation bilinear": [transforms.Resize(SIDE - 1, max_size=SIDE), transforms.CenterCrop(SIDE)],
}


@pytest.mark.parametrize("flags", FRAMINGS)
def test_the_framing_gives_torchvisions_pixels_and_is_stored(task, flags):
    ok(*ATTACH, task.weights, *flags.split())
    steps = transforms.Compose(FRAMINGS[flags])
    for image in (NOISE, NOISE.transpose(Image.Transpose.TRANSPOSE)):
        assert np.abs(rlle.load().preprocessing.crop(image).astype(int) - np.asarray(steps(image))).max() <= 1
    framing = flags.split()[1] if "--framing" in flags else "crop"
    assert rlle.info()["preprocessing"]["framing"] == framing
    assert f"{framing}, resized to" in ok("info").out


def test_a_resize_below_the_input_is_refused(task):
    assert "use --image-size" in run(*ATTACH, task.weights, "--resize", SIDE - 1).error


def test_long_pictures_are_kept_whole_unless_the_network_is_the_users(task):
    rng = np.random.default_rng(0)
    for name, colour in COLOURS.items():
        Path("long", name).mkdir(parents=True)
        for number in range(8):
            picture(colour, rng, (160, 40)).save(f"long/{name}/{number}.png")
    timm.models._hub.save_for_hf(tiny_network(), "saved", safe_serialization=True)
    flags = ["--image-size", SIDE, "--method", "lle", "--head-steps", 5]

    def framing(result):
        return result.json["model"]["preprocessing"]["framing"]

    published = ["finetune", "--backbone", "local-dir:saved", *flags]
    chosen = ok(*published, "--data", "long")
    assert framing(chosen) == "squash" and "Using --framing squash" in chosen.err
    assert framing(ok(*published, "--data", "long", "--framing", "crop")) == "crop"
    assert framing(ok(*published, "--data", task.test)) == "crop"
    own = ok("finetune", *task.backbone, *flags, "--data", "long")
    assert framing(own) == "crop" and "warning: These pictures are so long" in own.err


@pytest.fixture
def trained(task, model):
    """A network that knows the colours, in the file `own`."""
    network, (weight, bias) = tiny_network(), rlle.load(model).heads.mean_layer()
    network.fc.load_state_dict({"weight": weight, "bias": bias})
    save_file(network.state_dict(), "own")


@pytest.mark.parametrize("command", ["attach", "finetune"])
def test_the_networks_own_accuracy_is_shown_and_a_wrong_order_is_named(task, trained, command):
    words = [command, *ATTACH[1:], "own", "--classes", "names", "--data", task.test]
    words += ["--method", "lle", "--head-steps", 5, "--holdout", 0.3] if command == "finetune" else []
    Path("names").write_text(json.dumps(["blue", "green", "red"]))
    right = ok(*words).err
    assert re.search(r"own accuracy on these 3\d images is 100.0%", right) and "order of the classes" not in right
    Path("names").write_text(json.dumps(["green", "blue", "red"]))
    wrong = ok(*words).err
    assert float(re.search(r"images is ([\d.]+)%", wrong)[1]) == pytest.approx(33.3, abs=3)  # Strays don't count.
    assert "100% if output 0 is blue, 1 is green" in wrong


def test_numbered_outputs_beyond_ten_get_a_warning_about_their_order(task):
    save_file(tiny_network(classes=12).state_dict(), "own")
    assert "0, 1, 10, 11, 2" in ok(*ATTACH, "own").err
    shutil.copy(task.weights, "own")
    assert "warning" not in ok(*ATTACH, "own").err
