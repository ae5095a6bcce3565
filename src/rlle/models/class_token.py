"""A transformer's features come from its class token, so its last block need not finish the other tokens."""

import math

import torch
from torch import Tensor, nn

from rlle.runtime.device import Compute

_LAST_LAYERS = 3  # The attention's projection and the MLP's two.


class _FirstTokenLinear(nn.Linear):
    """Gives NaN for all the other tokens, so that any use of them shows."""

    def forward(self, tokens: Tensor) -> Tensor:
        if tokens.ndim != 3:
            return super().forward(tokens)
        first = super().forward(tokens[:, :1])
        return nn.functional.pad(first, (0, 0, 0, tokens.shape[1] - 1), value=math.nan)


@torch.no_grad()
def skip_unused_tokens(network: nn.Module, example: Tensor, compute: Compute) -> None:
    """Change `network` in place, unless `example` shows that it needs the other tokens."""
    linear = [module for module in network.modules() if isinstance(module, nn.Linear)]
    last = [module for module in linear[-_LAST_LAYERS:] if type(module) is nn.Linear]
    if len(linear) <= _LAST_LAYERS or not any(isinstance(module, nn.LayerNorm) for module in network.modules()):
        return
    for module in last:
        module.__class__ = _FirstTokenLinear
    with compute.autocast():
        features = network(example.to(compute.device))
    if not features.isfinite().all():
        for module in last:
            module.__class__ = nn.Linear
