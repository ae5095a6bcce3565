"""torchvision's classifiers."""

import re
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torchvision.models as zoo
from pydantic import JsonValue
from torch import nn

from rlle.data.images.preprocessing import Preprocessing
from rlle.errors import InputError, did_you_mean
from rlle.models.backbones.base import BackboneRequest, Pretrained, Tensors
from rlle.models.backbones.weight_files import read_weights
from rlle.models.backbones.weights import load_own_weights, load_strictly, restored
from rlle.models.backbones.wrappers import with_module_names, without_wrappers
from rlle.models.origin import Architecture
from rlle.runtime.downloads import RemoteFile, download

# torchvision sets `transform_input` only when it loads the weights itself, and it is not in the state dict.
_INCEPTION: dict[str, JsonValue] = {"aux_logits": False, "transform_input": True, "init_weights": False}
_ARGUMENTS = {*_INCEPTION, "image_size"}
_AUXILIARY_HEADS = ("AuxLogits.", "aux1.", "aux2.")


def names() -> list[str]:
    return list(zoo.list_models(module=zoo))


def imagenet_classes() -> list[str]:
    return list(zoo.ResNet18_Weights.DEFAULT.meta["categories"])


def published_weights(name: str) -> Any:
    """Return torchvision's record for `architecture[.WEIGHTS]`."""
    architecture, _, tag = name.partition(".")
    if architecture not in names():
        raise InputError(f"torchvision has no classifier '{architecture}'.{did_you_mean(architecture, names())}")
    choices = zoo.get_model_weights(architecture).__members__
    if (tag.upper() or "DEFAULT") not in choices:
        raise InputError(f"torchvision's {architecture} has no weights '{tag}'. It has {', '.join(choices)}.")
    return choices[tag.upper() or "DEFAULT"]


def load(request: BackboneRequest) -> Pretrained:
    published = published_weights(request.name)
    name = request.name.partition(".")[0]
    preset = published.transforms()
    native = Preprocessing(
        size=(preset.crop_size[0], preset.crop_size[0]),
        resize=preset.resize_size[0],
        interpolation=preset.interpolation.value,
        mean=preset.mean,
        std=preset.std,
    )
    preprocessing = request.sized(native)
    arguments = dict(_INCEPTION) if name in ("googlenet", "inception_v3") else {}
    if name.startswith("vit_"):
        arguments["image_size"] = (native if request.weights is None else preprocessing).size[0]
    given = _fetch(published.url) if request.weights is None else request.weights
    network = zoo.get_model(name, **arguments)
    given = without_wrappers(with_module_names(given, network), network.state_dict().keys())
    given = {_current_name(key): value for key, value in given.items() if not key.startswith(_AUXILIARY_HEADS)}
    architecture = Architecture(library="torchvision", name=name, arguments=arguments)
    loaded = f"torchvision:{name}.{published.name}"
    if request.weights is None:
        load_strictly(network, given)
        return Pretrained(network, architecture, preprocessing, loaded, classes=published.meta["categories"])
    return load_own_weights(Pretrained(network, architecture, preprocessing, loaded), given)


def restore(architecture: Architecture, tensors: Tensors) -> nn.Module:
    if architecture.name not in names() or not architecture.arguments.keys() <= _ARGUMENTS:
        raise InputError(f"This torchvision can't build '{architecture.name}' as described. Upgrade it.")
    return restored(partial(zoo.get_model, architecture.name, **architecture.arguments), architecture, tensors)


def _fetch(url: str) -> Tensors:
    digits = re.search(r"-([0-9a-f]+)\.pth$", url)
    remote = RemoteFile(url, f"sha256:{digits[1] if digits else ''}")
    theirs = Path(torch.hub.get_dir()) / "checkpoints" / remote.name
    return read_weights(theirs if theirs.is_file() and remote.matches(theirs) else download(remote, "torchvision"))


def _current_name(key: str) -> str:
    # DenseNet's published files date from when a module's name could hold a dot: "norm.1" is now "norm1".
    return re.sub(r"(denselayer\d+\.(?:norm|conv))\.([12])\.", r"\1\2.", key)
