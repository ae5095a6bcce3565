"""`--precision int8`: NNCF rounds the linear layers' weights, and OpenVINO rounds their inputs as they come.

The inputs' ranges are not fixed in advance from sample images. Such ranges clip images of other kinds, which are the
ones to be noticed: DINOv2's features of those were off by a third, where they are off by a twentieth this way.
"""

from typing import Any

from torch import nn

from rlle.errors import InputError
from rlle.inference.onnx.graph import import_extra, quietly

# This many channels of a token share one scale. Smaller groups round a little better, and run more slowly.
OPTIONS = {"DYNAMIC_QUANTIZATION_GROUP_SIZE": "128"}
_LEAST_LINEAR_SHARE = 0.5


def check_backbone(backbone: nn.Module) -> None:
    """OpenVINO has no such kernels for convolutions, which would lose precision and gain no speed."""
    weights = sum(parameter.numel() for parameter in backbone.parameters())
    linear = sum(layer.weight.numel() for layer in backbone.modules() if isinstance(layer, nn.Linear))
    if linear < _LEAST_LINEAR_SHARE * weights:
        raise InputError(
            f"--precision int8 speeds up linear layers, as in a transformer, and they hold only {linear / weights:.0%} "
            "of this backbone's weights. Leave it out, and try `rlle score --runtime openvino`."
        )


def quantised(model: Any) -> Any:
    """Return OpenVINO's `model` with int8 weights."""
    with quietly():
        nncf = import_extra("nncf", extra="openvino", purpose="--precision int8")
        return nncf.compress_weights(model, mode=nncf.CompressWeightsMode.INT8_SYM)
