"""timm's networks: by name, from `hf-hub:owner/name`, or from `local-dir:folder`."""

import json
import math
import re
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import timm
import torch
from timm.data import ImageNetInfo, infer_imagenet_subset
from torch import Tensor, nn

from rlle.data.images.preprocessing import BLACK, Preprocessing
from rlle.errors import InputError, did_you_mean, first_line, listing
from rlle.models.backbones.base import BackboneRequest, Pretrained, Tensors
from rlle.models.backbones.revisions import pinned_file
from rlle.models.backbones.timm_layouts import load_any_layout
from rlle.models.backbones.torchvision_family import imagenet_classes
from rlle.models.backbones.weight_files import read_weights
from rlle.models.backbones.weights import restored, taking_rgb
from rlle.models.backbones.wrappers import with_module_names, without_wrappers
from rlle.models.graft import example_images, find_classifier, remove_layers
from rlle.models.origin import Architecture
from rlle.runtime.hub import folder_file, hub_file, revision_of

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
# These make timm read or download files. Neither a config nor a checkpoint may pass them.
_LOADER_ARGUMENTS = ("pretrained", "checkpoint_path", "cache_dir", "device")


class PooledTransformer(nn.Module):
    """Gives the class token, and the mean patch token of an earlier block, which keeps more of the texture."""

    def __init__(self, transformer: Any, block: int) -> None:
        super().__init__()
        if block >= len(transformer.blocks):
            raise ValueError(f"its backbone has no block {block}")
        self.transformer, self.block = transformer, block

    def forward(self, images: Tensor) -> Tensor:
        tokens, (patches,) = self.transformer.forward_intermediates(images, [self.block], norm=True, output_fmt="NLC")
        return torch.cat([tokens[:, 0], patches.mean(1)], dim=1)


def names() -> list[str]:
    return [*timm.list_models(), *timm.list_pretrained()]


def load(request: BackboneRequest) -> Pretrained:
    name, config, arguments = _describe(request.name)
    preprocessing = request.sized(_preprocessing(config))
    if config.get("fixed_input_size"):  # timm takes the size from the weights' record, which a checkpoint lacks.
        height, width = preprocessing.size
        arguments["img_size"] = height if height == width else [height, width]
    grey = arguments.pop("in_chans", config["input_size"][0]) == 1
    # A classifier even where the published weights have none: the user's may.
    classes = int(config["num_classes"] or (0 if request.weights is None else 1000))
    architecture = Architecture(library="timm", name=name, arguments={**arguments, "num_classes": classes})
    loaded = request.name if ":" in request.name else f"timm:{name}.{config.get('tag')}"

    if request.weights is not None:
        network = build(architecture)
        given = without_wrappers(with_module_names(request.weights, network), network.state_dict().keys())
        built = Pretrained(network, architecture, preprocessing, loaded)
        pretrained = load_any_layout(
            built, given, partial(build, architecture), may_resize=request.image_size is not None
        )
    else:
        file = _weights_file(request.name, config)
        architecture = architecture.model_copy(update={"revision": revision_of(file)})
        given = read_weights(file)
        if grey and (stem := f"{config['first_conv']}.weight") in given:
            given[stem] = taking_rgb(given[stem])
        # timm does the loading, since it renames old keys and resizes position embeddings.
        source = {
            "state_dict": given,
            "source": None,
            "custom_load": False,
            "input_size": (3, *config["input_size"][1:]),
        }
        try:
            network = build(architecture, pretrained=True, pretrained_cfg=config | source)
        except RuntimeError as error:
            raise InputError(f"The weights of {request.name} don't fit {name}: {first_line(error)}.") from error
        pretrained = Pretrained(
            network, architecture, preprocessing, loaded, classes > 0, _class_names(config), grey=grey
        )
    return _without_projection(pretrained, f"{name}.{config.get('tag')}")


def _without_projection(pretrained: Pretrained, weights: str) -> Pretrained:
    """The last layer of an image-text model's tower maps into the space of the texts, and knows no classes."""
    if pretrained.classes or not pretrained.has_classifier or not re.search("clip|_pe_", weights):
        return pretrained
    record = timm.get_pretrained_cfg(weights) if weights in timm.list_pretrained(weights) else None
    if record is None or infer_imagenet_subset(record.to_dict()):
        return pretrained
    layers = find_classifier(pretrained.network, example_images(pretrained.preprocessing.size))
    if len(pretrained.network.get_parameter(f"{layers[-1]}.weight")) != record.num_classes:
        return pretrained
    remove_layers(pretrained.network, layers)
    architecture = pretrained.architecture.model_copy(update={"removed": tuple(layers)})
    return replace(pretrained, architecture=architecture, has_classifier=False)


def build(architecture: Architecture, **overrides: Any) -> nn.Module:
    if not timm.is_model(architecture.name) or ":" in architecture.name:
        raise InputError(f"This timm has no architecture '{architecture.name}'. Upgrade it.")
    if refused := [key for key in architecture.arguments if key.startswith(_LOADER_ARGUMENTS)]:
        raise InputError(f"The model's description sets {listing(refused)}, which would read other files.")
    network: nn.Module = timm.create_model(architecture.name, **{**architecture.arguments, **overrides})
    return network


def restore(architecture: Architecture, tensors: Tensors) -> nn.Module:
    network = restored(partial(build, architecture), architecture, tensors)
    return network if architecture.pooled_block is None else PooledTransformer(network, architecture.pooled_block)


def tensors(network: nn.Module) -> Tensors:
    return (network.transformer if isinstance(network, PooledTransformer) else network).state_dict()


def _describe(name: str) -> tuple[str, dict[str, Any], dict[str, Any]]:
    """Return the architecture's name, timm's record of its weights, and the constructor's arguments."""
    if ":" in name:
        return _read_config(_file_of(name, ("config.json",)))
    architecture, _, tag = name.partition(".")
    if not timm.is_model(architecture):
        raise InputError(f"timm has no model '{name}'.{did_you_mean(name, names())}")
    try:
        config = timm.get_pretrained_cfg(name)
    except RuntimeError as error:
        published = timm.list_pretrained(f"{architecture}.*")
        hint = did_you_mean(name, published) or f" It has {listing(published) or 'none'}."
        raise InputError(f"timm has no weights '{tag}' for {architecture}.{hint}") from error
    return architecture, (config or timm.models.PretrainedCfg()).to_dict(), {}


def _read_config(path: Path) -> tuple[str, dict[str, Any], dict[str, Any]]:
    try:
        saved = json.loads(path.read_bytes())
        defaults = timm.models.PretrainedCfg().to_dict(remove_null=False)
        given = saved.get("pretrained_cfg", {}) | saved
        config = {key: given.get(key, default) for key, default in defaults.items()}
        return saved["architecture"], config, dict(saved.get("model_args") or {})
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is not a timm config. For a transformers model, write hf:NAME.") from error


def _file_of(name: str, candidates: tuple[str, ...]) -> Path:
    kind, _, place = name.partition(":")
    return folder_file(place, candidates) if kind == "local-dir" else hub_file(place, candidates)


def _weights_file(name: str, config: dict[str, Any]) -> Path:
    if ":" in name:
        return _file_of(name, _WEIGHT_FILES)
    if not config.get("hf_hub_id"):
        raise InputError(f"timm has no weights for {name} on Hugging Face. Give your own with --weights.")
    own_name = config.get("hf_hub_filename")
    return pinned_file(config["hf_hub_id"], (own_name,) if own_name else _WEIGHT_FILES)


def _preprocessing(config: dict[str, Any]) -> Preprocessing:
    # torchvision's V2 weights were trained at 176 px, to be used at 224.
    prefix = "test_" if config.get("tag") == "tv2_in1k" and config.get("test_input_size") else ""
    channels, height, width = config[f"{prefix}input_size"]
    if channels not in (1, 3):
        raise InputError(f"This network takes {channels} input channels, and rlle feeds RGB or grey images.")
    kept = config.get(f"{prefix}crop_pct") or config.get("crop_pct") or 0.875
    full = (math.floor(height / kept), math.floor(width / kept))
    mean, std = ((*config[key] * 3,)[:3] for key in ("mean", "std"))
    framing = {"squash": "squash", "border": "pad"}.get(config.get("crop_mode") or "", "crop")
    return Preprocessing.model_validate(
        {
            "size": (height, width),
            "resize": full[0] if framing == "crop" and height == width else full,
            "framing": framing,
            "fill": [round(255 * each) for each in mean] if framing == "pad" else BLACK if kept > 1 else None,
            "interpolation": config["interpolation"],
            "mean": mean,
            "std": std,
        }
    )


def _class_names(config: dict[str, Any]) -> list[str] | None:
    if names := config.get("label_names"):
        if isinstance(names, dict):
            # JSON with sorted keys has "10" before "2".
            keys = sorted(names, key=int) if all(map(str.isdecimal, names)) else names
            names = [names[key] for key in keys]
        return [str(name) for name in names]
    subset = infer_imagenet_subset(config) if config["num_classes"] else None
    if subset == "imagenet-1k":
        return imagenet_classes()
    return [text.split(",")[0] for text in ImageNetInfo(subset).label_descriptions()] if subset else None
