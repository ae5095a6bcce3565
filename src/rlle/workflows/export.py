"""`rlle export`."""

from pathlib import Path
from typing import Unpack

from rlle.config import ExportOptions, ExportSettings, PathLike, model_path
from rlle.models.exporting import export_checkpoint, require_exporter
from rlle.reports.documents import SCHEMA, Document, describe_model
from rlle.runtime.device import choose_compute
from rlle.runtime.files import check_outputs, write_output
from rlle.workflows.checks import load_for_scoring


def export(output: PathLike, **options: Unpack[ExportOptions]) -> Document:
    """Write a model as one ONNX file, once ONNX Runtime has given the same scores with it, and report.

    The options are those of `rlle export`, with underscores for hyphens.
    """
    settings = ExportSettings.checked({"output": output, **options, "device": "cpu"})
    path = model_path(settings.model)
    check_outputs([settings.output], inputs=[path])
    require_exporter()
    checkpoint = load_for_scoring(path, settings, choose_compute(settings))
    content, differences = export_checkpoint(checkpoint, settings.coverage)
    write_output(Path(settings.output), content)
    return {
        "schema": SCHEMA,
        "model": describe_model(checkpoint.metadata, path),
        "path": settings.output,
        "bytes": len(content),
        "largest_differences": differences,
    }
