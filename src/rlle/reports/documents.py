"""The parts that every JSON report shares."""

import json
import math
import platform
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

from rlle import __version__
from rlle.checkpoints.metadata import Metadata
from rlle.reports.schema import SCHEMA, Header, ModelInfo, Unreadable
from rlle.runtime.files import write_output
from rlle.settings import Targets
from rlle.settings.fields import PathLike

if TYPE_CHECKING:
    from rlle.checkpoints.checkpoint import Checkpoint
    from rlle.core.calibration import Calibration
    from rlle.data.reading import ImageReader
    from rlle.runtime.device import Compute


def describe_model(metadata: Metadata, path: Path) -> ModelInfo:
    records = json.loads(metadata.to_json())
    member = metadata.members[0]
    backbone = sum(each.backbone_parameters for each in metadata.members)
    heads = sum(each.heads * len(metadata.classes) * (each.features + 1) for each in metadata.members)
    return {
        "path": str(path),
        "id": str(metadata.id),
        "history": records["history"],
        "feature_bytes": metadata.feature_bytes,
        "format": metadata.format,
        "written_by": metadata.written_by,
        "backbone": {
            "requested": member.requested,
            "loaded": member.loaded,
            "library": member.architecture.library,
            "architecture": member.architecture.name,
            "features": member.features,
            "revision": member.architecture.revision,
        },
        "members": len(metadata.members),
        "heads": sum(each.heads for each in metadata.members),
        "classes": list(metadata.classes),
        "parameters": {"backbone": backbone, "heads": heads},
        "keeps_layer": metadata.keeps_layer,
        "novelty": metadata.novelty,
        "preprocessing": metadata.preprocessing.described(),
        "calibration": records["calibration"],
        "training": records["training"],
    }


def header(checkpoint: "Checkpoint", path: Path, compute: "Compute", **targets: float) -> Header:
    model, environment = describe_model(checkpoint.metadata, path), describe_environment(compute)
    return {"schema": SCHEMA, "model": model, "environment": environment, "targets": targets}


def describe_targets(targets: Targets) -> dict[str, float]:
    """Those that are off by default are there only when they are on."""
    names = {"false_alarm", "coverage"}
    names |= {"max_error", "error_confidence"} if targets.max_error else set()
    return targets.model_dump(include=names | ({"per_class"} if targets.per_class else set()))


def describe_threshold(calibration: "Calibration | None", false_alarm: float) -> float | None:
    """Return the novelty above which an image is unknown; None if no image can be."""
    threshold = math.inf if calibration is None else calibration.novelty_threshold(false_alarm)
    return threshold if math.isfinite(threshold) else None


def describe_environment(compute: "Compute") -> dict[str, str]:
    return {
        "rlle": __version__,
        "python": platform.python_version(),
        **{package: version(package) for package in ("torch", "torchvision", "timm")},
        "platform": platform.platform(),
        "device": str(compute.device),
        "precision": compute.precision,
    }


def describe_unreadable(reader: "ImageReader") -> list[Unreadable]:
    return [{"path": path, "error": error} for path, error in reader.unreadable]


def to_json(document: Mapping[str, object]) -> str:
    """Return strict JSON: a NaN is an error here, not a token that other parsers refuse."""
    return json.dumps(document, indent=2, allow_nan=False) + "\n"


def write_json(document: Mapping[str, object], path: PathLike | None) -> None:
    """Save a report, if a `path` was asked for."""
    if path:
        write_output(Path(path), to_json(document).encode())
