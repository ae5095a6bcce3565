"""What people write without rlle: the other side of each ratio in speed.py and gpu.py."""

import multiprocessing
import pickle
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import timm
import torch
from torch import nn
from torch.utils.data import DataLoader
from transformers import AutoImageProcessor, AutoModel


def timed(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - started


def apart(function: Callable, *arguments: object) -> tuple[float, Any]:
    """Return the seconds that a call takes in a new process, once that has imported everything, and its result."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        seconds, result = pool.submit(_timed_call, function, arguments).result()
    return seconds, pickle.loads(result)


def _timed_call(function: Callable, arguments: tuple) -> tuple[float, bytes]:
    multiprocessing.set_start_method(None, force=True)  # The loader's workers start as they would in a script.
    results = []
    return timed(lambda: results.append(function(*arguments))), pickle.dumps(results[0])


def transform_of(network: nn.Module, *, training: bool = False) -> Callable:
    return timm.data.create_transform(**timm.data.resolve_model_data_config(network), is_training=training)


def timm_loop(
    name: str, weights: Path, folder: Path, *, device: str = "cpu", batch_size: int = 64, workers: int = 2
) -> list[int]:
    """Load a model and label a folder: in float32 on a CPU, under autocast on a GPU."""
    network = timm.create_model(name, checkpoint_path=weights).eval().to(device)
    images = timm.data.ImageDataset(str(folder), transform=transform_of(network))
    on_gpu, labels = device != "cpu", []
    with torch.no_grad(), torch.autocast(device, half_precision()) if on_gpu else nullcontext():
        for batch, _ in DataLoader(images, batch_size, num_workers=workers, pin_memory=on_gpu):
            labels += network(batch.to(device)).softmax(1).argmax(1).tolist()
    return labels


def transformers_loop(name: str, folder: Path) -> list[torch.Tensor]:
    """Load a model with its processor, and compute a folder's features in float32."""
    processor, network = AutoImageProcessor.from_pretrained(name), AutoModel.from_pretrained(name).eval()
    images = timm.data.ImageDataset(str(folder), transform=lambda image: processor(image)["pixel_values"][0])
    with torch.no_grad():
        return [network(batch).pooler_output for batch, _ in DataLoader(images, 32, num_workers=2)]


class Pooled(nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.network = AutoModel.from_pretrained(name)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.network(images).pooler_output


def half_precision() -> torch.dtype:
    return torch.bfloat16 if torch.cuda.get_device_capability()[0] >= 8 else torch.float16


def bare_openvino(network: nn.Module, precision: str) -> Callable[[float], float]:
    """Return a function that runs the backbone alone for some seconds, at its best batch size, and gives images/s."""
    from rlle.inference.backends.openvino import require_openvino, shared_core

    openvino = require_openvino()
    options = {"PERFORMANCE_HINT": "THROUGHPUT", "INFERENCE_PRECISION_HINT": {"bf16": "bf16"}.get(precision, "f32")}
    with warnings.catch_warnings(action="ignore"):
        model = openvino.convert_model(network.eval(), example_input=torch.randn(1, 3, 224, 224))

    def at_batch_size(size: int) -> Callable[[float], float]:
        model.reshape([size, 3, 224, 224])
        requests = openvino.AsyncInferQueue(shared_core().compile_model(model, "CPU", options))
        images = torch.randn(size, 3, 224, 224).numpy()

        def rate(seconds: float) -> float:
            started, count = time.perf_counter(), 0
            while time.perf_counter() - started < seconds:
                requests.start_async(images)
                count += size
            requests.wait_all()
            return count / (time.perf_counter() - started)

        rate(0.5)
        return rate

    return max(map(at_batch_size, (1, 4)), key=lambda rate: rate(3))
