"""rlle's own small networks. They have no published weights, so only `--mode scratch` asks for them."""

from torch import nn

from rlle.data.preprocessing import Preprocessing
from rlle.errors import InputError, did_you_mean
from rlle.models.backbones.base import Pretrained, Request, Tensors
from rlle.models.backbones.weights import restore_into
from rlle.models.metadata import Architecture
from rlle.models.small_networks import NETWORKS

LARGEST_SIDE = 128


def load(request: Request) -> Pretrained:
    name, side = request.name, request.image_size or 32
    if name not in NETWORKS:
        hint = did_you_mean(name.rpartition(":")[2], NETWORKS, 1)
        raise InputError(f"--mode scratch trains {', '.join(NETWORKS)}, and not '{name}'.{hint}")
    if side > LARGEST_SIDE:
        raise InputError(f"--mode scratch is for small images: use an --image-size of at most {LARGEST_SIDE}.")
    mean, std = (0.0, 1.0) if name == "mlp" else (0.5, 0.25)
    preprocessing = Preprocessing(
        size=(side, side), resize=side, interpolation="bicubic", mean=(mean,) * 3, std=(std,) * 3
    )
    architecture = Architecture(library="scratch", name=name, arguments={"side": side})
    return Pretrained(NETWORKS[name](side), architecture, preprocessing, f"scratch:{name}", has_classifier=False)


def tensors(network: nn.Module) -> Tensors:
    return network.state_dict()


def restore(architecture: Architecture, tensors: Tensors) -> nn.Module:
    side = architecture.arguments.get("side")
    if architecture.name not in NETWORKS or not (isinstance(side, int) and 0 < side <= LARGEST_SIDE):
        raise InputError(f"This rlle can't build '{architecture.name}' as described. Upgrade it.")
    return restore_into(NETWORKS[architecture.name](side), architecture, tensors)
