"""`rlle export`."""

from dataclasses import replace
from pathlib import Path
from typing import Unpack

import torch

from rlle.checkpoints.checkpoint import Checkpoint
from rlle.checkpoints.storage import checkpoint_bytes, load_checkpoint
from rlle.data.outputs import check_outputs
from rlle.errors import InputError
from rlle.finetuning.replacing import check_replacement
from rlle.inference.limits import warn_of_limits
from rlle.inference.onnx.export import export_checkpoint, require_exporter
from rlle.inference.scorer import load_model
from rlle.reports.documents import describe_model
from rlle.reports.schema import SCHEMA, ExportReport
from rlle.runtime.files import write_output
from rlle.settings import ExportSettings, model_path
from rlle.settings.fields import PathLike, flag_of
from rlle.settings.keywords import ExportOptions


def export(output: PathLike, **options: Unpack[ExportOptions]) -> ExportReport:
    """Write a model as one ONNX file, or as a checkpoint without its table of images, and report.

    Args:
        output: Where to save it. A name that ends in `.safetensors` asks for a checkpoint.
        **options: The flags of `rlle export`, with underscores for hyphens. The main ones are `model`, the checkpoint,
            and `float32`, for runtimes without float64.
    """
    settings = ExportSettings.checked({"output": output, **options})
    path = model_path(settings.model)
    target = Path(settings.output)
    check_outputs([target], inputs=[path])
    differences: dict[str, float] = {}
    if target.suffix.lower() == ".safetensors":
        checkpoint = _to_hand_on(path, settings)
        check_replacement(target, is_named=True)
        content = checkpoint_bytes(checkpoint)
        write_output(target, content, backup=True)
    else:
        require_exporter()
        checkpoint = load_model(path, settings)
        warn_of_limits(checkpoint, settings)
        content, differences = export_checkpoint(checkpoint, settings)
        write_output(target, content)
    return {
        "schema": SCHEMA,
        "model": describe_model(checkpoint.metadata, path),
        "path": settings.output,
        "bytes": len(content),
        "largest_differences": differences,
    }


def _to_hand_on(path: Path, settings: ExportSettings) -> Checkpoint:
    """Return the model without its table, and without the hashes by which its bank and its record name images."""
    needless = settings.changed - {"model", "output"}
    if needless:
        raise InputError(
            f"{flag_of(min(needless))} is for an ONNX file. Whoever gets a checkpoint gives it to `rlle score`."
        )
    model = load_checkpoint(path)
    bank = model.bank and replace(model.bank, owners=torch.zeros_like(model.bank.owners))
    record = model.training and model.training.model_copy(update={"fingerprint": ""})
    return replace(model, stored_table=None, bank=bank, training=record, handed_on=True).standing_for(model.file)
