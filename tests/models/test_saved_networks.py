"""Networks as publishers and trainers save them load, or the refusal names the cause and the remedy."""

import hashlib
import shutil
from pathlib import Path

import pytest
import timm
import torch
from helpers import SIDE, TINY, ok, run, serving, tiny_network
from huggingface_hub import constants
from safetensors.torch import save, save_file
from timm.data import ImageNetInfo
from timm.layers import resample_abs_pos_embed
from torch.nn.utils import parametrizations, prune

import rlle
from rlle.errors import InputError
from rlle.models.backbones.revisions import PINNED
from rlle.models.building import load_headless
from rlle.runtime.downloads import download_path
from rlle.settings import BackboneSettings

VIT = "vit_tiny_patch16_224"
FLAGS = ["--framing", "squash", "--mean", "0.4", "--std", "0.2"]


@pytest.fixture
def save_vit():
    """Save a transformers classifier in the folder `own`."""
    transformers = pytest.importorskip("transformers")

    def saved(labels, *, processor=True):
        sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
        config = transformers.ViTConfig(image_size=32, patch_size=8, id2label=dict(enumerate(labels)), **sizes)
        network = transformers.ViTForImageClassification(config).eval()
        network.save_pretrained("own")
        if processor:
            transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained("own")
        return network

    return saved


def headless(backbone, **options):
    return load_headless(BackboneSettings(backbone=backbone, **options))


def test_class_names_keep_their_commas_unless_they_are_imagenets_synonyms(save_vit):
    names = ["Pepper,_bell___spot", "Pepper,_bell___healthy", "leek, young"]
    save_vit(names)
    assert headless("hf:own").classes == names
    save_vit(ImageNetInfo().label_descriptions())
    assert headless("hf:own").classes[:2] == ["tench", "goldfish"]
    save_vit([f"part {number}, worn" for number in range(1000)])
    assert headless("hf:own").classes[7] == "part 7, worn"


def test_timms_numbered_names_are_in_the_order_of_their_numbers():
    names = {key: f"class {key}" for key in sorted(map(str, range(12)))}
    timm.models._hub.save_for_hf(tiny_network(12), "own", model_config={"label_names": names}, safe_serialization=True)
    assert headless("local-dir:own").classes == [f"class {number}" for number in range(12)]


def test_flags_replace_a_missing_image_processor(save_vit):
    network = save_vit(["a", "b"], processor=False)
    error = run("attach", "--backbone", "hf:own", "--framing", "pad").error
    assert "has no preprocessor_config.json" in error and error.endswith("give what it did: --mean, --std.")
    ok("attach", "--backbone", "hf:own", *FLAGS)
    described = rlle.info()["preprocessing"]
    assert described == described | {"size": [32, 32], "framing": "squash", "mean": [0.4] * 3, "std": [0.2] * 3}
    inputs = torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(rlle.load()(inputs).mean(1), network(inputs).logits)


def test_a_folder_without_a_config_says_what_it_lacks(save_vit):
    save_vit(["a", "b"])
    assert "Write hf:own" in run("attach", "--backbone", "own").error
    assert "--backbone hf:own" in run("attach", "--backbone", TINY, "--weights", "own").error
    Path("own/config.json").unlink()
    assert "own has no config.json" in run("attach", "--backbone", "hf:own").error
    Path("own/adapter_config.json").write_text("{}")
    assert "merge_and_unload" in run("attach", "--backbone", "hf:own").error


@pytest.mark.parametrize("registers", [False, True])
@torch.no_grad()
@pytest.mark.usefixtures("small_timm_networks")
def test_metas_dinov2_files_load_at_any_size(registers):
    name = "vit_small_patch14_reg4_dinov2" if registers else "vit_small_patch14_dinov2"
    ours = timm.create_model(name, num_classes=0, img_size=98).state_dict()
    theirs = ours | {"mask_token": torch.zeros(1, 384)}
    if registers:  # Meta's layout has another name for them, and a position for the class token.
        theirs["register_tokens"] = theirs.pop("reg_token")
        theirs["pos_embed"] = torch.cat([torch.zeros(1, 1, 384), ours["pos_embed"]], dim=1)
    torch.save(theirs, "meta.pth")
    for side in (98, 56):
        positions = resample_abs_pos_embed(ours["pos_embed"], [side // 14] * 2, num_prefix_tokens=int(not registers))
        expected = timm.create_model(name, num_classes=0, img_size=side).eval()
        expected.load_state_dict(ours | {"pos_embed": positions})
        inputs = torch.randn(1, 3, side, side)
        loaded = headless(name, weights="meta.pth", image_size=side)
        torch.testing.assert_close(loaded.backbone(inputs), expected(inputs))


@pytest.mark.usefixtures("small_timm_networks")
def test_a_classifier_of_another_size_or_patch_is_never_resized_in_silence():
    save_file(timm.create_model(VIT, num_classes=3, img_size=32).state_dict(), "own")
    attach = ["attach", "--weights", "own", "--backbone"]
    assert "Give it with --image-size" in run(*attach, f"timm:{VIT}").error
    assert "warning: The weights were trained at another" in ok(*attach, f"timm:{VIT}", "--image-size", 48).err
    save_file(timm.create_model(VIT, num_classes=3, img_size=32, patch_size=8).state_dict(), "own")
    assert "don't fit" in run(*attach, f"timm:{VIT}", "--image-size", 64).error


@pytest.mark.parametrize("with_base", [True, False])
@pytest.mark.parametrize("backbone", [TINY, "torchvision:resnet18"])
def test_an_adapter_is_to_be_merged_first(with_base, backbone):
    base = tiny_network().state_dict() if with_base else {}
    tensors = {name.replace("0.conv1.", "0.conv1.base_layer."): tensor for name, tensor in base.items()}
    tensors |= {f"layer1.0.conv1.lora_{part}.default.weight": torch.ones(2, 2) for part in "AB"}
    torch.save({f"base_model.model.{name}": tensor for name, tensor in tensors.items()}, "own.pt")
    with pytest.raises(InputError, match=r"LoRA.*merge_and_unload"):
        headless(backbone, weights="own.pt", image_size=SIDE)


@pytest.mark.parametrize(
    ("wrap", "remedy"),
    [
        (lambda layer: prune.l1_unstructured(layer, "weight", 0.5), "prune.remove"),
        (parametrizations.weight_norm, "remove_parametrizations"),
    ],
)
def test_a_layer_that_is_still_wrapped_is_named(wrap, remedy):
    network = tiny_network()
    wrap(network.layer1[0].conv1)
    torch.save(network.state_dict(), "own.pt")
    error = run("attach", "--backbone", TINY, "--weights", "own.pt").error
    assert remedy in error and "layer1.0.conv1" in error


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("model.safetensors", b"version https://git-lfs.invalid/spec/v1\n", "git lfs pull"),
        ("best.pth", b"<!DOCTYPE html><html>", "a web page"),
        ("best.onnx", b"\x08\x07\x12\x07pytorch", "an ONNX model"),
        ("best.h5", b"\x89HDF\r\n\x1a\n\0", "a Keras model"),
        ("model.safetensors.index.json", b"{}", "sharded weights"),
    ],
)
def test_a_file_of_another_kind_is_named(name, content, cause):
    Path(name).write_bytes(content)
    assert cause in run("attach", "--backbone", TINY, "--weights", name).error


@pytest.mark.filterwarnings("ignore")
def test_a_torchscript_program_is_named():
    torch.jit.save(torch.jit.trace(torch.nn.Linear(2, 2), torch.zeros(2)), "own.pt")
    assert "is a TorchScript program" in run("attach", "--backbone", TINY, "--weights", "own.pt").error


@pytest.mark.parametrize(("side", "unseen"), [(32, 0), (40, 8)])
@pytest.mark.usefixtures("small_timm_networks")
def test_the_strip_that_patches_do_not_cover_is_named(side, unseen):
    save_file(timm.create_model(VIT, num_classes=3, img_size=side).state_dict(), "own")
    notes = ok("attach", "--backbone", f"timm:{VIT}", "--weights", "own", "--image-size", side).err
    assert (
        f"last {unseen} rows and {unseen} columns. --image-size 32 or 48" in notes if unseen else "patches" not in notes
    )
    inputs = torch.randn(1, 3, side, side)
    changed = inputs.clone()
    changed[..., -8:, :] = 9
    assert torch.equal(rlle.load().features(inputs), rlle.load().features(changed)) == bool(unseen)


@pytest.mark.usefixtures("small_timm_networks")
def test_a_pinned_backbone_is_fetched_at_its_commit_which_info_shows(monkeypatch, empty_cache):
    repository = "timm/resnet18.a1_in1k"
    commit, body = PINNED[repository], save(timm.create_model("resnet18").state_dict())
    headers = [("ETag", hashlib.sha256(body).hexdigest()), ("X-Repo-Commit", commit)]
    with serving(lambda request: request.reply(body, headers=headers)) as server:
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        ok("attach", "--backbone", "resnet18.a1_in1k", "--image-size", SIDE)
    assert {path for path in server.requests if "resolve" in path} == {
        f"/{repository}/resolve/{commit}/model.safetensors"
    }
    assert rlle.info()["backbone"]["revision"] == commit and commit in ok("info", terminal=True).out

    # A file that was placed by hand is still used, and no commit is claimed for it.
    shutil.rmtree(empty_cache)
    monkeypatch.setenv("RLLE_DOWNLOAD", "none")
    placed = download_path("timm--resnet18.a1_in1k", "model.safetensors")
    placed.parent.mkdir(parents=True)
    placed.write_bytes(body)
    ok("attach", "--backbone", "resnet18.a1_in1k", "--image-size", SIDE)
    assert rlle.info()["backbone"]["revision"] is None


@pytest.mark.parametrize("repository", PINNED)
def test_the_manual_gives_each_pinned_backbones_commit_and_licence(repository):
    manual = (Path(__file__).parents[2] / "docs" / "backbones.md").read_text()
    (row,) = [line for line in manual.splitlines() if f"`{PINNED[repository][:12]}`" in line]
    assert repository in row and "Apache 2.0" in manual.partition("## Revisions and licences")[2].partition("\n## ")[0]
