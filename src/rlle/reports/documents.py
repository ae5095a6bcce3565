"""The parts that every JSON report shares."""

import json
import math
import platform
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlle import __version__
from rlle.models.metadata import Metadata
from rlle.runtime.files import write_output

if TYPE_CHECKING:
    from rlle.core.calibration import Calibration
    from rlle.data.items import Unreadable
    from rlle.runtime.device import Compute

SCHEMA = 1

Document = dict[str, Any]


def describe_model(metadata: Metadata, path: Path) -> Document:
    member = metadata.members[0]
    backbone = sum(each.backbone_parameters for each in metadata.members)
    heads = sum(each.heads * len(metadata.classes) * (each.features + 1) for each in metadata.members)
    return {
        "path": str(path),
        "format": metadata.format,
        "written_by": metadata.written_by,
        "backbone": {
            "requested": member.requested,
            "loaded": member.loaded,
            "library": member.architecture.library,
            "architecture": member.architecture.name,
            "features": member.features,
        },
        "members": len(metadata.members),
        "heads": sum(each.heads for each in metadata.members),
        "classes": list(metadata.classes),
        "parameters": {"backbone": backbone, "heads": heads},
        "keeps_layer": metadata.keeps_layer,
        "novelty": metadata.novelty,
        **json.loads(json.dumps(metadata.model_dump(include={"preprocessing", "calibration", "training"}))),
    }


def describe_run(metadata: Metadata, path: Path, compute: "Compute") -> Document:
    """Return how every report starts."""
    return {"schema": SCHEMA, "model": describe_model(metadata, path), "environment": describe_environment(compute)}


def describe_threshold(calibration: "Calibration | None", false_alarm: float) -> float | None:
    """Return the novelty above which an image is unknown; None if no image can be."""
    threshold = math.inf if calibration is None else calibration.novelty_threshold(false_alarm)
    return threshold if math.isfinite(threshold) else None


def describe_environment(compute: "Compute") -> Document:
    return {
        "rlle": __version__,
        "python": platform.python_version(),
        **{package: version(package) for package in ("torch", "torchvision", "timm")},
        "platform": platform.platform(),
        "device": str(compute.device),
        "precision": compute.precision,
    }


def describe_unreadable(failures: Iterable["Unreadable"]) -> list[Document]:
    return [{"path": failure.path, "error": failure.error} for failure in failures]


def to_json(document: Document) -> str:
    """Return strict JSON: a NaN is an error here, not a token that other parsers refuse."""
    return json.dumps(document, indent=2, allow_nan=False) + "\n"


def write_json(document: Document, path: Path) -> None:
    write_output(path, to_json(document).encode())
