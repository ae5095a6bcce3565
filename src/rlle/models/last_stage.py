"""Find the modules at the end of a backbone that a branch can copy, by watching one pass."""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from rlle.models.branch import Branched
from rlle.models.graft import example_images

# The copy does this share of the network's arithmetic at most, which is the last stage of a ResNet.
_LARGEST_SHARE = 0.34
# A smaller one could learn little that the heads alone can't.
_SMALLEST_SHARE = 0.02
_TOLERANCE = 1e-3


@dataclass(frozen=True)
class LastStage:
    names: tuple[str, ...]
    """Of its modules, in the order in which they run."""
    network_flops: int
    """Of one image's pass through the whole network."""
    fan_in: float
    """How many inputs the unit of a typical weight has."""


@dataclass
class _Call:
    name: str
    flops_before: int
    end: int = 0
    """The number of the first call after this module has returned."""


def find_last_stage(backbone: nn.Module, size: tuple[int, int]) -> LastStage | None:
    """Return the longest run of last blocks that is cheap enough, and that gives the same features when doubled.

    Args:
        backbone: The network, on the CPU and in evaluation mode.
        size: The height and width of its input.
    """
    calls, flops = _calls_of(backbone, example_images(size, 1))
    example = example_images(size, 2)
    with torch.no_grad():
        expected = backbone(example).flatten(1)
    for first, call in enumerate(calls):
        is_cheap = _SMALLEST_SHARE * flops <= flops - call.flops_before <= _LARGEST_SHARE * flops
        if is_cheap and _is_block(backbone, call.name):
            names = _outermost_from(calls, first)
            if _doubles_rightly(backbone, names, example, expected):
                return LastStage(names, flops, _fan_in(backbone, names))
    return None


def _calls_of(backbone: nn.Module, example: Tensor) -> tuple[list[_Call], int]:
    """Return the calls of the modules that have weights, in the order in which they start, and the pass's flops."""
    calls: list[_Call] = []
    running: list[_Call] = []
    counter = FlopCounterMode(display=False)

    def enter(name: str, *_: object) -> None:
        calls.append(_Call(name, counter.get_total_flops()))
        running.append(calls[-1])

    def leave(*_: object) -> None:
        running.pop().end = len(calls)

    # With gradients, attention does not take the fused path that hides its arithmetic.
    with ExitStack() as hooks, torch.enable_grad(), counter:
        for name, module in backbone.named_modules():
            if name and next(module.parameters(), None) is not None:
                hooks.enter_context(module.register_forward_pre_hook(partial(enter, name)))
                hooks.enter_context(module.register_forward_hook(leave))
        backbone(example)
    return calls, counter.get_total_flops()


def _is_block(backbone: nn.Module, name: str) -> bool:
    """A stage starts with a member of a list of layers, or with a child of the network itself."""
    parent = name.rpartition(".")[0]
    return not parent or isinstance(backbone.get_submodule(parent), nn.Sequential | nn.ModuleList)


def _outermost_from(calls: list[_Call], first: int) -> tuple[str, ...]:
    names = []
    while first < len(calls):
        names.append(calls[first].name)
        first = calls[first].end
    return tuple(names)


@torch.no_grad()
def _doubles_rightly(backbone: nn.Module, names: tuple[str, ...], example: Tensor, expected: Tensor) -> bool:
    if len(set(names)) < len(names):
        return False
    try:
        features = Branched(backbone, names)(example)
    except Exception:  # Such as a shortcut around the stage's start, or code that looks inside a module.
        return False
    both = expected.repeat(1, 2)
    return features.shape == both.shape and bool((features - both).abs().max() <= _TOLERANCE * both.abs().max())


def _fan_in(backbone: nn.Module, names: tuple[str, ...]) -> float:
    weights = [each for name in names for each in backbone.get_submodule(name).parameters() if each.ndim > 1]
    return sum(each.numel() * each[0].numel() for each in weights) / sum(each.numel() for each in weights)
