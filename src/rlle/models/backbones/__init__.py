"""From a backbone's name to a network with its weights."""

from collections.abc import Callable
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import cast

from torch import nn

from rlle.errors import InputError, did_you_mean
from rlle.models.backbones.base import BackboneRequest, Family, Pretrained, Tensors
from rlle.models.backbones.misfits import MisfitError, known_cause
from rlle.models.backbones.weight_files import read_weights, split_key
from rlle.models.branch import Branched
from rlle.models.last_stage import find_last_stage
from rlle.models.origin import Architecture, Library
from rlle.models.own_head import HIDDEN, WithHiddenLayers, restore_hidden

__all__ = ["Pretrained", "backbone_tensors", "family", "load_backbone", "restore_backbone"]

_COPIED = "copied."
# Each prefix's library, and what of the prefix that library wants to see.
_PREFIXES: dict[str, tuple[Library, str]] = {
    "torchvision": ("torchvision", ""),
    "timm": ("timm", ""),
    "hf-hub": ("timm", "hf-hub:"),
    "local-dir": ("timm", "local-dir:"),
    "hf": ("transformers", ""),
}


def family(library: Library) -> Family:
    """Import a library's module when it is needed: each takes seconds, and one is optional."""
    return cast(Family, import_module(f"{__name__}.{library}_family"))


def backbone_tensors(architecture: Architecture, backbone: nn.Module) -> Tensors:
    """Return what a checkpoint stores of a backbone."""
    if isinstance(backbone, Branched):
        # Under the library's own names, which outlast its renaming of modules.
        own, copied = (backbone_tensors(architecture, backbone.side(which)) for which in ("original", "copy"))
        return own | {_COPIED + name: tensor for name, tensor in copied.items() if not tensor.equal(own[name])}
    tensors_of: Callable[[nn.Module], Tensors] = getattr(family(architecture.library), "tensors", nn.Module.state_dict)
    if isinstance(backbone, WithHiddenLayers):
        return tensors_of(backbone[0]) | backbone[-1].state_dict(prefix=HIDDEN)
    return tensors_of(backbone)


def restore_backbone(architecture: Architecture, tensors: Tensors, size: tuple[int, int]) -> nn.Module:
    """`size` is the height and width of its input."""
    if not architecture.branch:
        return _restore_plain(architecture, tensors)
    own = {name: tensor for name, tensor in tensors.items() if not name.startswith(_COPIED)}
    changed = {name.removeprefix(_COPIED): tensor for name, tensor in tensors.items() if name not in own}
    network = _restore_plain(architecture, own).eval()
    trained = _restore_plain(architecture, own | changed)
    if dict(network.named_modules()).keys() >= set(architecture.branch):
        return Branched(network, architecture.branch, trained)
    stage = find_last_stage(network, size)  # The library has renamed the modules since.
    inside = tuple(f"{name}." for name in stage.names) if stage else ()
    expected = trained.state_dict()
    if stage and all(
        each.equal(expected[name]) or name.startswith(inside) for name, each in network.state_dict().items()
    ):
        return Branched(network, stage.names, trained)
    raise InputError(f"This version of {architecture.library} builds the network without {architecture.branch[0]}.")


def _restore_plain(architecture: Architecture, tensors: Tensors) -> nn.Module:
    restore = family(architecture.library).restore
    if not architecture.hidden_layers:
        return restore(architecture, tensors)
    network = restore(architecture, {name: each for name, each in tensors.items() if not name.startswith(HIDDEN)})
    return WithHiddenLayers(network, restore_hidden(architecture.hidden_layers, tensors))


def load_backbone(
    name: str,
    *,
    weights: str | None = None,
    image_size: int | None = None,
    framed: bool = False,
    normalised: bool = False,
) -> Pretrained:
    """Build the network that `name` asks for, with the state dict in `weights` or its published one."""
    tensors = read_weights(*split_key(weights)) if weights else None
    try:
        return _load(BackboneRequest(name, tensors, image_size, framed, normalised))
    except MisfitError as error:
        if cause := known_cause([*error.surplus, *(tensors or ())]):
            raise InputError(cause) from error
        raise


def _load(request: BackboneRequest) -> Pretrained:
    name = request.name
    prefix, colon, rest = name.partition(":")
    if colon:
        if prefix not in _PREFIXES:
            hint = did_you_mean(prefix, _PREFIXES, 1) or f" The prefixes are {', '.join(_PREFIXES)}."
            raise InputError(f"The backbone '{name}' has an unknown prefix.{hint}")
        library, kept = _PREFIXES[prefix]
        return family(library).load(replace(request, name=kept + rest))
    if Path(name).is_file():
        raise InputError(f"{name} is a file. Pass an rlle checkpoint as --model, or a state dict as --weights.")
    if "/" in name:
        meant = name.removeprefix("timm/") if name.startswith("timm/") else f"hf:{name}"
        raise InputError(f"The backbone '{name}' needs a prefix, or no owner. Did you mean {meant}?")
    if "." in name:
        return family("timm").load(request)
    from rlle.models.backbones import bare_names

    return bare_names.load(request)
