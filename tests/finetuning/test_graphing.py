"""Steps that are replayed as a CUDA graph, against the same steps launched one kernel at a time."""

import pytest
import torch
from helpers import ok, tensors_of
from torch import nn

from rlle.finetuning.training.graphing import Graphed

pytestmark = [pytest.mark.cuda, pytest.mark.real_device("the pretend one has no graphs")]


@pytest.fixture
def replays(monkeypatch):
    calls, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda self: calls.append(1) or replay(self))
    return calls


def weights_after_steps(wrap, disturb):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(4, 16), nn.Dropout(0.5), nn.Linear(16, 3)).cuda()
    optimizer = torch.optim.SGD(network.parameters(), 0.1)

    def gradients(inputs, labels):
        loss = nn.functional.cross_entropy(disturb(network(inputs)), labels)
        loss.backward()
        return loss.detach()

    gradients = wrap(gradients, list(network.parameters()))
    for step in range(8):
        torch.manual_seed(step)
        gradients(torch.randn(5, 4).cuda(), torch.randint(3, (5,)).cuda())
        optimizer.step()
        optimizer.zero_grad()
    return network[0].weight


@pytest.mark.parametrize(
    ("disturb", "replayed"),
    [
        (lambda logits: logits, 5),
        (lambda logits: logits / logits.abs().max().item(), 0),
        (lambda logits: logits * torch.rand([]).item(), 0),
    ],
    ids=["dropout", "the host waits", "the host draws"],
)
def test_only_a_step_without_the_host_is_replayed_and_the_weights_are_the_same(replays, disturb, replayed):
    assert weights_after_steps(Graphed, disturb).equal(weights_after_steps(lambda plain, _: plain, disturb))
    assert len(replays) == replayed


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("mode", ["joint", "scratch"])
def test_a_run_gives_the_same_model_with_and_without_a_graph(task, replays, mode, precision):
    start = task.backbone if mode == "joint" else ["--backbone", "resnet18", "--batch-size", 32]
    words = ["finetune", *start, "--data", task.train, "--repulsion", task.repulsion, "--mode", mode, "--epochs", 3]
    ok(*words, "--head-steps", 50, "--precision", precision, "-o", "plain", "--compile", "never")
    assert not replays
    ok(*words, "--head-steps", 50, "--precision", precision, "-o", "graphed")
    assert len(replays) == 12
    plain = tensors_of("plain")
    assert all(tensor.equal(plain[name]) for name, tensor in tensors_of("graphed").items())
