"""Tensors on their way to disk, and their identity."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from rlle.runtime.files import write_output


def write_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str], *, backup: bool = False) -> None:
    # Copies, because safetensors refuses tensors that share memory or are stored channels last.
    plain = {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }
    write_output(path, safetensors.torch.save(plain, metadata), backup=backup)


def fingerprint(tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name, tensor in tensors.items():
        digest.update(name.encode())
        digest.update(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()
