"""Choose the device, the precision and the batch size that suit this machine."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace

import loky
import torch

from rlle.errors import InputError
from rlle.runtime.cuda_builds import missing_kernels
from rlle.runtime.cudnn import exact_convolutions
from rlle.runtime.events import log
from rlle.runtime.ranks import ranks
from rlle.runtime.shared_arrays import CAN_SHARE_ARRAYS
from rlle.settings import Runtime, RuntimeSettings, ScorerSettings

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# On a CPU, small batches win: their activations stay in the processor's cache.
_BATCH_SIZES = {"cpu": 8, "mps": 32, "cuda": 128}
# Tiny images come in larger batches, or Python would take longer than the backbone.
_USUAL_PIXELS, _LARGEST_BATCH = 224 * 224, 256
_MOST_WORKERS = 16
# A worker process takes 300 MB, and its interpreter's lock leaves room for a few threads.
_WORKERS_IN_A_PROCESS = 3
_ROOM_IN_MEMORY = 256 << 20
# Two threads that use MPS at once abort the process (pytorch/pytorch#197805).
_turn_on_mps = threading.RLock()


@dataclass(frozen=True)
class Compute:
    """Runtime settings with every "auto" decided."""

    device: torch.device
    precision: str
    batch_size: int | None
    """None leaves it to the size of the images."""
    workers: int
    """How many images are decoded at once."""
    runtime: Runtime = "torch"
    precision_is_auto: bool = False
    """The user left the precision open."""

    @property
    def processes(self) -> int:
        """How many worker processes decode a large job. On a CPU the backbone is the limit, and threads keep up."""
        if self.device.type == "cpu" or not CAN_SHARE_ARRAYS:
            return 0
        return max(1, self.workers // _WORKERS_IN_A_PROCESS)

    @property
    def float_precision(self) -> str:
        """The precision of all that is not quantised. In int8, only the linear layers are."""
        return _native_precision(self.device) if self.precision == "int8" else self.precision

    @property
    def dtype(self) -> torch.dtype:
        return _DTYPES[self.float_precision]

    def in_float32(self) -> "Compute":
        """For a model that half precision's rounding would upset, unless the user named a precision."""
        return replace(self, precision="fp32") if self.precision_is_auto else self

    def batch_size_at(self, size: tuple[int, int]) -> int:
        multiple = max(1, _USUAL_PIXELS // (size[0] * size[1]) // 4)
        return self.batch_size or min(_BATCH_SIZES[self.device.type] * multiple, _LARGEST_BATCH)

    def kernels(self) -> AbstractContextManager[object]:
        """Return the context for a backbone's passes, including the backward ones, which autocast must not see."""
        if self.device.type == "mps":
            return _turn_on_mps
        return exact_convolutions() if self.device.type == "cuda" else nullcontext()

    @contextmanager
    def autocast(self) -> Iterator[None]:
        """Run a backbone's forward pass at this precision."""
        with (
            self.kernels(),
            nullcontext() if self.float_precision == "fp32" else torch.autocast(self.device.type, self.dtype),
        ):
            yield


def choose_compute(settings: RuntimeSettings, calibrated_in: str | None = None) -> Compute:
    """A precision that the user left open follows the one that the model was `calibrated_in`, where the device can."""
    if settings.precision == "auto" and calibrated_in == "int8":  # Its calibration holds for no other.
        if settings.device not in ("auto", "cpu"):
            raise InputError(
                f"This model was calibrated in int8, which runs on the CPU. For --device {settings.device}, run "
                "`rlle calibrate --precision fp32` first."
            )
        settings = settings.model_copy(update={"precision": "int8"})
    runtime = _choose_runtime(settings)
    device = _choose_device("cpu" if runtime == "openvino" else settings.device)
    if device.type == "cuda" and ranks().count > 1:
        torch.cuda.set_device(device)
    # On a CPU the backbone needs the cores, and a few decoders keep up with it.
    workers = min(_cores() // 4 if device.type == "cpu" else _cores(), _MOST_WORKERS)
    return Compute(
        device=device,
        precision=_auto_precision(device, calibrated_in) if settings.precision == "auto" else settings.precision,
        batch_size=settings.batch_size,
        workers=max(1, max(2, workers) if settings.workers is None else settings.workers),
        runtime=runtime,
        precision_is_auto=settings.precision == "auto",
    )


def openvino_flag(precision: str) -> str:
    """Name the flag that asked for OpenVINO, for a message."""
    return "--precision int8" if precision == "int8" else "--runtime openvino"


def _choose_runtime(settings: RuntimeSettings) -> Runtime:
    is_asked_for = isinstance(settings, ScorerSettings) and settings.runtime == "openvino"
    if not is_asked_for and settings.precision != "int8":
        return "torch"
    if settings.device not in ("auto", "cpu"):
        raise InputError(f"{openvino_flag(settings.precision)} runs on the CPU. Leave out --device {settings.device}.")
    return "openvino"


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy to the device. From pinned memory, the copy does not wait for the GPU's earlier work."""
    if device.type == "cuda" and not tensor.is_cuda:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def memory_format_on(device: torch.device) -> torch.memory_format:
    """Channels last is the faster layout for images, but MPS computes wrong results in it.

    There, `grid_sample` misreads such images (pytorch/pytorch#174339), and so does BatchNorm's backward pass (#175189).
    """
    return torch.contiguous_format if device.type == "mps" else torch.channels_last


def room_on(device: torch.device) -> int:
    """Return how many bytes of training data may stay on the device. The rest is for the network."""
    if device.type != "cuda":
        return _ROOM_IN_MEMORY
    # The driver counts as used what PyTorch has freed and keeps for reuse.
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return int(torch.cuda.mem_get_info(device)[0] + cached) // 4


def _cores() -> int:
    """This rank's share of the cores, within the process's affinity and its container's CPU quota."""
    cores: int = loky.cpu_count()
    return cores // ranks().local_count


def _choose_device(name: str) -> torch.device:
    if name == "cpu":
        return torch.device(name)
    counts = {
        "cuda": torch.cuda.device_count() if torch.cuda.is_available() else 0,
        "mps": int(torch.backends.mps.is_available()),
        "cpu": 1,
    }
    if ranks().count > 1:
        device = _device_of_rank(name, counts["cuda"])
    elif name == "auto":
        device = torch.device(next(kind for kind, count in counts.items() if count))
    else:
        device = _named_device(name, counts)
    if device.type == "cuda" and give_up_on(device, missing_kernels(device), requested=name):
        return torch.device("cpu")
    return device


def give_up_on(device: torch.device, fault: str | None, *, requested: str) -> bool:
    """Return whether to go on with the CPU because of a `fault`. For a device that the user named, that is an error.

    Under torchrun, every rank follows the first one that has a fault.
    """
    faults = [each for each in ranks().gather(fault and f"The device {device} {fault}.") if each]
    if faults and requested != "auto":
        raise InputError(f"{faults[0]} To go on without it, use --device cpu.")
    if faults:
        log.warning("%s Going on with the CPU.", faults[0])
    return bool(faults)


def _named_device(name: str, counts: dict[str, int]) -> torch.device:
    kind, colon, index = name.partition(":")
    if kind not in counts or (colon and not index.isdecimal()):
        raise InputError(f"--device can't be '{name}'. Use auto, cpu, cuda, cuda:N or mps.")
    if int(index or 0) >= counts[kind]:
        raise InputError(
            f"--device {name} is not available: PyTorch sees {counts[kind]} {kind} devices. Use --device auto."
        )
    return torch.device(name)


def _device_of_rank(name: str, gpus: int) -> torch.device:
    if name == "auto" and not gpus:
        return torch.device("cpu")
    if name not in ("auto", "cuda"):
        raise InputError(
            f"--device can't be '{name}' under torchrun, where each rank has its own. Use auto, cpu or cuda."
        )
    if ranks().local_count > gpus:
        raise InputError(
            f"torchrun started {ranks().local_count} processes here, and PyTorch sees {gpus} cuda devices. "
            "Start one for each, or use --device cpu."
        )
    return torch.device("cuda", ranks().local_index)


def _auto_precision(device: torch.device, calibrated_in: str | None) -> str:
    """Of the formats that a calibration was not made in, float32 is the closest to it."""
    native = _native_precision(device)
    if calibrated_in in (None, native):
        return native
    return "fp16" if calibrated_in == "fp16" and device.type != "cpu" else "fp32"


def _native_precision(device: torch.device) -> str:
    if device.type == "cuda":
        major, _ = torch.cuda.get_device_capability(device)
        return "bf16" if major >= 8 else "fp16" if major == 7 else "fp32"
    if device.type == "cpu":
        # Without these instructions bfloat16 is emulated, and slower than float32.
        checks = ("_is_avx512_bf16_supported", "_is_amx_tile_supported")
        if any(getattr(torch.cpu, check, bool)() for check in checks):
            return "bf16"
    return "fp32"
