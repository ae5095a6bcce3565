"""Load a state dict into a network: every tensor of the backbone, or none."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rlle.errors import listing
from rlle.models.backbones.base import Pretrained, Tensors
from rlle.models.backbones.misfits import MisfitError
from rlle.models.graft import example_images, find_classifier, remove_layers
from rlle.models.origin import Architecture

_LUMA = (0.299, 0.587, 0.114)  # How Pillow, torchvision and OpenCV turn RGB into grey.
# The last four are the steps of a truncated normal.
_INITIALISERS = {"kaiming_uniform_", "normal_", "uniform_", "erfinv_", "mul_", "add_", "clamp_"}


def load_own_weights(built: Pretrained, tensors: Tensors) -> Pretrained:
    """Load the user's weights into a new network. A head that is not the network's kind is handed on as tensors."""
    network, expected = built.network, built.network.state_dict()
    stem = next((name for name, tensor in expected.items() if tensor.ndim == 4 and tensor.shape[1] == 3), "")
    if grey := stem in tensors and tensors[stem].shape[1:2] == (1,):
        tensors = tensors | {stem: taking_rgb(tensors[stem])}
    layers = find_classifier(network, example_images(built.preprocessing.size))
    for name in layers:
        layer = network.get_submodule(name)
        for kind, parameter in list(layer.named_parameters()):
            if (given := tensors.get(f"{name}.{kind}")) is not None:
                setattr(layer, kind, nn.Parameter(torch.empty(*given.shape[:1], *parameter.shape[1:])))
    if not any(_faults(network, tensors).values()):
        load_strictly(network, tensors)
        return replace(built, grey=grey)

    removed = _replaced_modules(network, layers, tensors)
    remove_layers(network, removed)
    backbone, slot = network.state_dict().keys(), layers[-1].partition(".")[0]
    head = {}
    for name, tensor in tensors.items():
        module, dot, _ = name.partition(".")
        if dot and name not in backbone and (module == slot or not hasattr(network, module)):
            head[name] = tensor
    load_strictly(network, {name: tensor for name, tensor in tensors.items() if name not in head})
    # Beside a head of the user's, the published classifier is often still there, unused.
    old = {name: tensor for name, tensor in head.items() if name in expected and tensor.shape == expected[name].shape}
    new = {name: tensor for name, tensor in head.items() if name not in old}
    outputs = {len(tensor) for name, tensor in old.items() if name.startswith(f"{layers[-1]}.")}
    if new and outputs and not any(tensor.shape[1:] == (*outputs,) for tensor in new.values()):
        head = new
    architecture = built.architecture.model_copy(update={"removed": removed})
    return replace(built, architecture=architecture, has_classifier=False, head=head, grey=grey)


def taking_rgb(weight: Tensor) -> Tensor:
    """Turn a convolution of grey pictures into the same one of RGB pictures, whose channels are normalised alike."""
    return weight.float() * torch.tensor(_LUMA)[:, None, None]


def _replaced_modules(network: nn.Module, layers: list[str], tensors: Tensors) -> tuple[str, ...]:
    """Name what the user replaced: the classifier's layers, or the whole sequence that ends in them."""
    parent = layers[-1].rpartition(".")[0]
    if parent and isinstance(network.get_submodule(parent), nn.Sequential):
        faults = _faults(network, tensors)
        unfit = [name for name in faults["missing"] + faults["misshapen"] if name.startswith(f"{parent}.")]
        if any(not name.startswith(f"{layers[-1]}.") for name in unfit):
            return (parent,)
    return tuple(layers)


def _faults(network: nn.Module, tensors: Tensors) -> dict[str, list[str]]:
    expected = network.state_dict()
    return {
        # Old files lack BatchNorm's step counter, which frozen statistics never read.
        "missing": [name for name in expected if name not in tensors and not name.endswith("num_batches_tracked")],
        "surplus": [name for name in tensors if name not in expected],
        "misshapen": [name for name in tensors if name in expected and tensors[name].shape != expected[name].shape],
    }


def load_strictly(network: nn.Module, tensors: Tensors) -> None:
    expected, faults = network.state_dict(), _faults(network, tensors)
    shapes = {name: (tensors[name].shape, expected[name].shape) for name in faults["misshapen"]}
    check_complete(missing=faults["missing"], surplus=faults["surplus"], misshapen=shapes)
    given = OrderedDict(expected | tensors)
    given._metadata = expected._metadata  # type: ignore[attr-defined]  # MNASNet won't load without it.
    network.load_state_dict(given)


def check_complete(*, missing: list[str], surplus: list[str], misshapen: Mapping[str, tuple[torch.Size, ...]]) -> None:
    """`misshapen` has each such tensor's shape in the file, and in the network."""
    faults = {"missing": missing, "surplus": surplus, "of another shape": list(misshapen)}
    if not (found := [f"{len(names)} {fault} ({listing(names, 3)})" for fault, names in faults.items() if names]):
        return
    advice = "Name the backbone that they were trained with, with its library's prefix."
    if misshapen and not missing and not surplus:
        name, (given, expected) = next(iter(misshapen.items()))
        if all("pos" in each for each in misshapen):
            advice = "They were trained at another input size. Give it with --image-size."
        elif len(misshapen) == 1 and len(given) == len(expected) == 4 and expected[1] == 3 != given[1]:
            advice = f"They take {given[1]} input channels, and rlle feeds RGB or grey images."
        advice = f"{name} is {list(given)}, and not {list(expected)}. {advice}"
    message = f"The weights don't fit this architecture. Of their tensors, {'; '.join(found)}. {advice}"
    raise MisfitError(message, surplus)


class _Uninitialised(TorchFunctionMode):
    """Skips the drawing of a new network's parameters, which is most of the time that it takes to load a model."""

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        options = options or {}
        target = arguments[0] if arguments else options.get("tensor")
        if isinstance(target, nn.Parameter) and getattr(function, "__name__", "") in _INITIALISERS:
            return target
        return function(*arguments, **options)


def restored(build: Callable[[], nn.Module], architecture: Architecture, tensors: Tensors) -> nn.Module:
    """Build a network, and turn it into the backbone that `architecture` and `tensors` describe."""
    with _Uninitialised():  # Loading is strict, so every parameter is overwritten.
        network = build()
    remove_layers(network, architecture.removed)
    if architecture.layer_norm_eps:
        for module in network.modules():
            if isinstance(module, nn.LayerNorm):
                module.eps = architecture.layer_norm_eps
    load_strictly(network, tensors)
    return network
