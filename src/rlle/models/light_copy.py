"""A copy of a network that takes no memory."""

import copy
from itertools import chain

from torch import nn


def light_copy(network: nn.Module) -> nn.Module:
    """Copy the modules, frozen, and share their memory. Tensors of the copy may be replaced, but not written to."""
    shared = {
        id(tensor): nn.Parameter(tensor.detach(), False) if isinstance(tensor, nn.Parameter) else tensor.detach()
        for tensor in chain(network.parameters(), network.buffers())
    }
    return copy.deepcopy(network, shared).eval()
