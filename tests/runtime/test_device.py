import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import ok, run, tensors_of
from pretend import pretend_accelerator

import rlle
from rlle.errors import InputError
from rlle.runtime.cudnn import exact_convolutions
from rlle.runtime.device import Compute, choose_compute, room_on
from rlle.settings import RuntimeSettings

CUDA = Compute(torch.device("cuda"), "fp32", None, 1)
CUDA_12_6 = ["sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90"]
CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]
EXACT = ("ieee", True, False)


def switches():
    cudnn = torch.backends.cudnn
    return cudnn.conv.fp32_precision, cudnn.deterministic, cudnn.benchmark


def test_a_pass_on_cuda_has_no_tf32_and_leaves_the_hosts_switches_as_they_were(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    with pytest.raises(ZeroDivisionError), CUDA.autocast():
        assert switches() == EXACT
        raise ZeroDivisionError
    assert switches() == ("tf32", False, True) and torch.backends.cudnn.allow_tf32
    with Compute(torch.device("cpu"), "bf16", None, 1).autocast():
        assert switches() == ("tf32", False, True) and (torch.ones(2, 2) @ torch.ones(2, 2)).dtype == torch.bfloat16


def test_passes_that_overlap_restore_the_switches_only_at_the_end():
    before, began, ended = switches(), threading.Event(), threading.Event()

    def second_pass():
        with CUDA.autocast():
            began.set()
            ended.wait(60)
            return switches()

    with ThreadPoolExecutor(1) as pool:
        with CUDA.autocast():
            second = pool.submit(second_pass)
            began.wait(60)
        ended.set()
        assert second.result() == EXACT
    assert switches() == before != EXACT


def test_the_backward_pass_has_the_same_switches(task, monkeypatch):
    seen, backward = [], torch.Tensor.backward
    monkeypatch.setattr(Compute, "kernels", lambda _: exact_convolutions())
    monkeypatch.setattr(torch.Tensor, "backward", lambda loss: (seen.append(switches()), backward(loss)))
    ok("finetune", "--data", task.test, "--mode", "scratch", "--backbone", "mlp", "--method", "map", "--epochs", 2)
    assert seen == [EXACT] * 2 and switches() != EXACT


def test_memory_that_pytorch_keeps_for_reuse_counts_as_room(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (1000, 8000))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 5000)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 2000)
    assert room_on(CUDA.device) == 1000


@pytest.mark.cuda
def test_a_float32_convolution_on_a_gpu_has_float32s_error():
    images, weight = torch.randn(16, 64, 32, 32, dtype=torch.float64), torch.randn(64, 64, 3, 3, dtype=torch.float64)
    expected = torch.conv2d(images, weight)
    with CUDA.autocast():
        actual = torch.conv2d(images.float().cuda(), weight.float().cuda()).cpu()
    assert (actual - expected).norm() / expected.norm() < 3e-5  # TF32's is ten times this.


@pytest.mark.cuda
@pytest.mark.parametrize("mode", ["heads", "joint"])
@pytest.mark.slow
def test_a_seed_gives_the_same_resnet_on_a_gpu(task, mode):
    for name in ("first", "second"):
        ok(*task.finetune, "--mode", mode, "-o", name)
    torch.testing.assert_close(tensors_of("first"), tensors_of("second"), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("capability", "builds", "advice"),
    [
        ((6, 0), CUDA_13, "built for 7.5 to 12.0. To use this GPU, install a build for an older CUDA"),
        ((7, 0), CUDA_13, "an older CUDA"),
        ((12, 0), CUDA_12_6, "built for 5.0 to 9.0. To use this GPU, install a build for a newer CUDA"),
        ((7, 0), ["sm_60", "sm_80"], "another CUDA"),
    ],
    ids=["P100", "V100", "RTX 5090", "a gap"],
)
def test_a_gpu_without_kernels_is_left_alone_with_advice(monkeypatch, caplog, capability, builds, advice):
    with pretend_accelerator("cuda"), monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
        patch.setattr(torch.cuda, "get_arch_list", lambda: builds)
        assert choose_compute(RuntimeSettings()).device.type == "cpu"
        with pytest.raises(InputError, match=advice) as refusal:
            choose_compute(RuntimeSettings(device="cuda"))
    assert advice in caplog.text and "compute capability {}.{}".format(*capability) in str(refusal.value)


def test_a_command_says_once_that_it_goes_on_with_the_cpu(task, model, monkeypatch):
    with pretend_accelerator("cuda"), monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_50"])
        result = ok("evaluate", "--data", task.test, "--model", model)
    assert result.json["environment"]["device"] == "cpu" and result.err.count("Going on with the CPU") == 1


@pytest.mark.parametrize(
    ("capability", "builds", "precision"),
    [
        ((6, 1), CUDA_12_6, "fp32"),
        ((7, 0), CUDA_12_6, "fp16"),
        ((7, 5), CUDA_13, "fp16"),
        ((8, 9), CUDA_13, "bf16"),
        ((13, 0), CUDA_13, "bf16"),
        ((9, 0), ["sm_90a"], "bf16"),
        ((9, 4), ["gfx90a", "gfx942"], "bf16"),
    ],
    ids=["GTX 1080", "V100", "T4", "RTX 4090", "through PTX", "a suffix", "ROCm"],
)
def test_a_gpu_with_kernels_is_used(monkeypatch, capability, builds, precision):
    with pretend_accelerator("cuda"), monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
        patch.setattr(torch.cuda, "get_arch_list", lambda: builds)
        compute = choose_compute(RuntimeSettings())
    assert (compute.device.type, compute.precision) == ("cuda", precision)


@pytest.mark.parametrize(
    ("complaint", "message"),
    [
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", "Out of memory"),
        ("cuDNN error: CUDNN_STATUS_ALLOC_FAILED", "Out of memory"),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", "Out of memory"),
        ("MPS backend out of memory (MPS allocated: 9.01 GB)", "Out of memory"),
        ("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED", "may be a bug"),
    ],
)
def test_a_library_that_can_not_allocate_is_out_of_memory(task, model, complaint, message):
    def failing(*_):
        raise RuntimeError(complaint)

    with pretend_accelerator("cuda") as accelerator:
        accelerator.kernels = {"conv2d": failing}
        assert message in run("score", task.test, "--model", model, expect=4).err


@pytest.mark.parametrize("mode", ["joint", "scratch"])
def test_nothing_is_channels_last_on_mps(task, mode):
    layouts = set()

    def convolution(images, weight, *rest):
        layouts.update((images.is_contiguous(), weight.is_contiguous()))
        return torch.conv2d(images, weight, *rest)

    network = task.backbone if mode == "joint" else ["--backbone", "resnet10-slim", "--image-size", 16]
    with pretend_accelerator("mps") as accelerator:
        accelerator.kernels = {"conv2d": convolution}
        ok("finetune", *network, "--data", task.test, "--mode", mode, "--epochs", 1, "--head-steps", 1)
    assert layouts == {True}


def test_threads_take_turns_on_mps(task, model):
    def slow_convolution(*arguments):
        time.sleep(0.002)  # Long enough for another thread to come in.
        return torch.conv2d(*arguments)

    paths = sorted(task.test.glob("*/00[01].png"))
    with pretend_accelerator("mps") as accelerator, ThreadPoolExecutor(4) as pool:
        accelerator.kernels = {"conv2d": slow_convolution}
        scorers = list(pool.map(rlle.Scorer, [model, model]))
        results = list(pool.map(lambda scorer: scorer.score(paths), scorers * 4))
    assert all([row.label for row in rows] == [path.parent.name for path in paths] for rows in results)
