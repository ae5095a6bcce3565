"""A backbone compiled by OpenVINO, for `--runtime openvino` and `--precision int8`."""

import queue
from collections.abc import Callable
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rlle.data.items import digest_of
from rlle.errors import RlleError, first_line
from rlle.inference.backends import int8
from rlle.inference.cache_keys import features_key, patches_key
from rlle.inference.encoder import Encoded, Encoder, PatchTap, no_images
from rlle.inference.onnx.graph import example_pixels, import_extra, to_onnx
from rlle.models.ensemble import Classifier
from rlle.runtime.device import Compute, openvino_flag
from rlle.runtime.events import log
from rlle.runtime.files import atomic_write, cache_folder
from rlle.runtime.versions import code_digest

_CODE = ("inference/backends/int8.py", "inference/backends/openvino.py", "inference/onnx/graph.py")
_LIBRARIES = ("nncf", "onnxscript", "openvino")
_PRECISIONS = {"fp32": "f32", "bf16": "bf16", "fp16": "f16"}
_TOLERANCES = {"fp32": 0.01, "bf16": 0.25, "fp16": 0.25, "int8": 0.25}


def require_openvino(flag: str = "--runtime openvino") -> Any:
    return import_extra("openvino", extra="openvino", purpose=flag)


@cache
def shared_core() -> Any:
    """One for the life of the process. A freed one leaves its signal stack installed, and Ctrl-C would then crash."""
    return require_openvino().Core()


class OpenVinoBackend:
    """Each core takes an image at a time. Making one refuses what can't work, before any image is read."""

    def __init__(self, classifier: Classifier, compute: Compute, patch_tap: PatchTap | None) -> None:
        self._flag = openvino_flag(compute.precision)
        if compute.precision == "int8":
            int8.check_backbone(classifier.backbone)
        require_openvino(self._flag)
        self._classifier = classifier
        self._tap = patch_tap
        self._outputs = list(no_images(classifier.heads.features, patch_tap).present)
        self._precision = compute.precision
        self._arithmetic = {
            "INFERENCE_PRECISION_HINT": _PRECISIONS[compute.float_precision],
            **(int8.OPTIONS if compute.precision == "int8" else {}),
        }
        self._options = {
            **self._arithmetic,
            "INFERENCE_NUM_THREADS": torch.get_num_threads(),
            "NUM_STREAMS": torch.get_num_threads(),
            "ENABLE_CPU_PINNING": False,  # The decoders share the cores.
        }
        self._idle: queue.SimpleQueue[Any] = queue.SimpleQueue()

    @property
    def identity(self) -> str:
        processor = shared_core().get_property("CPU", "FULL_DEVICE_NAME")
        abilities = shared_core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        return f"{code_digest(_CODE, _LIBRARIES)} {processor} {abilities} {self._precision} {self._arithmetic}"

    def prepare(self) -> None:
        _ = self._compiled

    def launch(self, pixels: np.ndarray) -> Callable[[], Encoded]:
        encoded = self._run(self._compiled, pixels)
        return lambda: encoded

    def _run(self, compiled: Any, pixels: np.ndarray) -> Encoded:
        requests = [self._request(compiled) for _ in pixels]
        for request, image in zip(requests, pixels, strict=True):
            request.start_async(image[None])
        for request in requests:
            request.wait()
        outputs = {name: np.concatenate([each.get_tensor(name).data for each in requests]) for name in self._outputs}
        for request in requests:
            self._idle.put(request)
        return Encoded(**{name: torch.from_numpy(values) for name, values in outputs.items()})

    def _request(self, compiled: Any) -> Any:
        try:
            return self._idle.get_nowait()
        except queue.Empty:
            return compiled.create_infer_request()

    @cached_property
    def _compiled(self) -> Any:
        key = features_key(self._classifier, self.identity)
        if self._tap:
            key = patches_key(key, self._tap)
        folder = cache_folder() / "openvino" / digest_of(key, str(self._options)).hex()
        if (compiled := self._load(folder)) is not None:
            return compiled
        log.info("Compiling the backbone for OpenVINO. The result is cached.")
        encoder = Encoder.plain(self._classifier, self._tap)
        compiled = self._compile(encoder)
        self._check(compiled, encoder)
        _store(compiled, folder)
        return compiled

    def _compile(self, encoder: Encoder) -> Any:
        import_extra("onnxscript", extra="openvino", purpose=self._flag)
        graph = to_onnx(encoder, self._classifier.preprocessing.size, self._outputs, any_batch=False)
        try:
            model = shared_core().read_model(graph.SerializeToString())
            if self._precision == "int8":
                model = int8.quantised(model)
            return shared_core().compile_model(model, "CPU", self._options)
        except RuntimeError as error:
            cause = first_line(error)
            raise RlleError(f"OpenVINO can't run this backbone: {cause}. Leave out {self._flag}.") from error

    @torch.no_grad()
    def _check(self, compiled: Any, encoder: Encoder) -> None:
        pixels = example_pixels(self._classifier.preprocessing.size, 2)
        actual = self._run(compiled, pixels.numpy()).present
        for name, expected in encoder(pixels).items():
            error = (actual[name] - expected).norm() / expected.norm().clamp_min(1e-12)
            if not error <= _TOLERANCES[self._precision]:
                raise RlleError(
                    f"OpenVINO's {name} differ from PyTorch's by {error:.0%} at precision {self._precision}. "
                    f"Try --precision fp32, or leave out {self._flag}."
                )

    def _load(self, folder: Path) -> Any:
        for file in folder.glob("*.blob"):
            try:
                if _blob_name(blob := file.read_bytes()) == file.name:  # OpenVINO would run damaged weights.
                    return shared_core().import_model(blob, "CPU", self._options)
            except (OSError, RuntimeError) as error:
                log.debug("Can't use %s: %s.", file, first_line(error))
        return None


def _store(compiled: Any, folder: Path) -> None:
    exported = compiled.export_model()
    blob = exported if isinstance(exported, bytes) else exported.getvalue()
    try:
        with atomic_write(folder / _blob_name(blob)) as file:
            file.write(blob)
    except OSError as error:
        log.warning("The compiled backbone is not cached: can't write to %s: %s.", folder, first_line(error))


def _blob_name(blob: bytes) -> str:
    return f"{digest_of(blob).hex()}.blob"
