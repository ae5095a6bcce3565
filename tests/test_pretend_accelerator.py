"""The pretend accelerator must fail where a real one would. Each test plants such a bug in rlle itself."""

import pytest
import torch
from helpers import ok, run
from pretend import pretend_accelerator

from rlle.core import prediction
from rlle.finetuning.training import batches
from rlle.inference.backends import pytorch


@pytest.mark.parametrize("kind", ["cuda", "mps"])
def test_it_finds_a_tensor_that_is_left_on_the_cpu(task, monkeypatch, kind):
    moved = batches.to_device
    # The labels are the only int64 values below 3; the rows that go with them are larger.
    monkeypatch.setattr(batches, "to_device", lambda rows, device: rows if rows.max() < 3 else moved(rows, device))
    with pretend_accelerator(kind):
        result = run(*task.finetune, "--head-steps", 1, "--precision", "fp32", expect=4)
    assert "Expected all tensors to be on the same device, but cross_entropy got one on the CPU" in result.err


def test_it_finds_float64_on_mps(task, monkeypatch):
    mix = prediction.mix
    monkeypatch.setattr(prediction, "mix", lambda logits: mix(logits.double()))
    command = [*task.finetune, "--mode", "heads", "--head-steps", 1, "--precision", "fp32"]
    with pretend_accelerator("cuda"):
        ok(*command)
    with pretend_accelerator("mps"):
        assert "Cannot convert a MPS Tensor to float64" in run(*command, expect=4).err


def test_it_finds_a_copy_that_is_not_awaited(task, model, monkeypatch):
    command = ["score", task.test, "--model", model, "--precision", "fp32"]
    with pretend_accelerator("cuda"):
        assert len(ok(*command).rows) == 36
        monkeypatch.setattr(pytorch, "copy_to_host", lambda tensor: tensor.to("cpu", non_blocking=True).clone)
        assert "output is not finite" in run(*command, expect=4).err


def test_an_event_delivers_only_the_copies_that_came_before_it():
    with pretend_accelerator("cuda"):
        first = torch.ones(2, device="cuda").to("cpu", non_blocking=True)
        event = torch.cuda.current_stream().record_event()
        second = torch.ones(2, device="cuda").to("cpu", non_blocking=True)
        event.synchronize()
        assert first.tolist() == [1, 1] and second.isnan().all()
        torch.cuda.synchronize()
        assert second.tolist() == [1, 1]


@pytest.mark.cuda
@pytest.mark.parametrize(
    "misuse",
    [
        lambda there: there + torch.ones(3),
        lambda there: torch.cat([there, torch.ones(3)]),
        lambda there: there.numpy(),
        lambda there: there.pin_memory(),
        lambda there: torch.ones(3)[there.long()],
        lambda there: torch.nn.Linear(3, 1)(there),
        lambda there: torch.rand(3, device=there.device, generator=torch.Generator()),
    ],
    ids=["add", "cat", "numpy", "pin", "index", "module", "generator"],
)
def test_it_refuses_what_cuda_refuses(misuse):
    """This and the next run on a real GPU too, which holds the pretend one to the truth."""
    with pytest.raises((RuntimeError, TypeError), match=r"(?i)device|cpu"):
        misuse(torch.ones(3, device="cuda"))


@pytest.mark.cuda
def test_it_allows_what_cuda_allows():
    here = torch.ones(3)
    there = here.cuda()
    there += torch.tensor(1.0)
    assert here.tolist() == [1, 1, 1] and there[torch.tensor([0])].is_cuda
    assert not here.copy_(there).is_cuda and here.tolist() == [2, 2, 2]
    layer = torch.nn.Linear(3, 1).to("cuda")
    layer(there).sum().backward()
    assert layer.weight.grad.is_cuda and layer.weight.grad.cpu().tolist() == [[2, 2, 2]]
