"""Replay a step's forward and backward passes as one CUDA graph.

A fast GPU runs the kernels of a small batch in less time than Python takes to launch them one by one.
"""

import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from rlle.errors import RlleError, first_line
from rlle.runtime.events import log

# Takes a batch's inputs and labels, leaves the gradients in the parameters, and returns the loss.
Gradients = Callable[[Tensor, Tensor], Tensor]

# The first steps choose kernels and compile, which a graph can't hold.
_PLAIN_STEPS = 3


def can_graph(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_initialized()


class Graphed:
    """Gives the same gradients, by the same kernels. Batches must keep their shape, and start without gradients."""

    def __init__(self, gradients: Gradients, parameters: Sequence[nn.Parameter]) -> None:
        self._gradients = gradients
        self._parameters = parameters
        self._calls = 0
        self._is_replayable = False
        self._replay: Gradients | None = None

    def __call__(self, inputs: Tensor, labels: Tensor) -> Tensor:
        self._calls += 1
        with torch.cuda.device(inputs.device):
            if self._calls == _PLAIN_STEPS:
                return self._watched(inputs, labels)
            if self._is_replayable and self._replay is None:
                self._replay = self._captured(inputs, labels)
            return (self._replay or self._gradients)(inputs, labels)

    def _watched(self, inputs: Tensor, labels: Tensor) -> Tensor:
        """Take a plain step, and see whether the host takes part: by waiting for a value, or by drawing one."""
        mode = torch.cuda.get_sync_debug_mode()
        generator = torch.get_rng_state()
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                loss = self._gradients(inputs, labels)
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        waits = any("called a synchronizing" in str(warning.message) for warning in caught)
        self._is_replayable = not waits and torch.equal(generator, torch.get_rng_state())
        log.debug("The steps %s be replayed as a CUDA graph.", "will" if self._is_replayable else "can't")
        return loss

    def _captured(self, inputs: Tensor, labels: Tensor) -> Gradients:
        graph = torch.cuda.CUDAGraph()
        own_inputs = inputs.clone()
        own_labels = labels.clone()
        try:
            with torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"):
                loss = self._gradients(own_inputs, own_labels)
        except RuntimeError as error:
            raise RlleError(f"This step can't be a CUDA graph: {first_line(error)}. Add --compile never.") from error
        gradients = [parameter.grad for parameter in self._parameters]

        def replay(inputs: Tensor, labels: Tensor) -> Tensor:
            own_inputs.copy_(inputs)
            own_labels.copy_(labels)
            graph.replay()
            for parameter, gradient in zip(self._parameters, gradients, strict=True):
                parameter.grad = gradient
            return loss

        return replay
