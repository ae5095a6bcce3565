"""`rlle evaluate`."""

import os
import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Unpack

import torch

from rlle.config import DEFAULT_COVERAGE, DEFAULT_FALSE_ALARM, PathLike, RuntimeOptions, ScoreSettings, model_path
from rlle.core.calibration import decide
from rlle.data.labels import class_indices, labelled_only
from rlle.data.opening import open_source
from rlle.errors import InputError
from rlle.models.features import Extractor
from rlle.reports.documents import (
    SCHEMA,
    Document,
    describe_environment,
    describe_model,
    describe_unreadable,
    write_json,
)
from rlle.reports.evaluation import in_distribution_section, ood_section
from rlle.runtime.device import choose_compute
from rlle.runtime.events import log
from rlle.runtime.files import check_outputs
from rlle.workflows.checks import load_for_scoring, require_images


def evaluate(
    data: PathLike,
    *,
    model: PathLike | None = None,
    ood: Mapping[str, PathLike] | Sequence[PathLike] | PathLike = (),
    false_alarm: float = DEFAULT_FALSE_ALARM,
    coverage: float = DEFAULT_COVERAGE,
    bit_depth: int | None = None,
    output: PathLike | None = None,
    **runtime: Unpack[RuntimeOptions],
) -> Document:
    """Measure a model on labelled `data` and on sets of OOD images, and return the report.

    `ood` maps names to sources, or lists them as `[NAME=]SRC`. With `output`, the report is saved as JSON too.
    """
    settings = ScoreSettings.checked(
        {"false_alarm": false_alarm, "coverage": coverage, "bit_depth": bit_depth, **runtime}
    )
    path = model_path(model)
    named = _named(ood)
    check_outputs([output], inputs=[path, data, *named.values()])
    source = open_source(data, "test")
    ood_sources = {name: open_source(text, "test") for name, text in named.items()}
    compute = choose_compute(settings)
    checkpoint = load_for_scoring(path, settings, compute)
    classes = checkpoint.classifier.classes
    items = labelled_only(list(source), source.name)
    if class_indices(items, classes, source.name) is None:
        log.warning("%s has no labels, so accuracy and the like are null.", source.name)
    ood_items = {name: list(each) for name, each in ood_sources.items()}

    extractor = Extractor(checkpoint.classifier, compute)
    judge = partial(decide, calibration=checkpoint.calibration, false_alarm=false_alarm, coverage=coverage)
    features = require_images(extractor.extract(items, "In-distribution images"), source.name)
    known = checkpoint.predict(features.values)
    labels = class_indices(features.items, classes, source.name)
    measured = in_distribution_section(known, judge(known), torch.tensor(labels) if labels else None)
    ood_sections = {}
    for name, each in ood_sources.items():
        strange = checkpoint.predict(require_images(extractor.extract(ood_items[name], name), each.name).values)
        ood_sections[name] = {"source": each.name, **ood_section(known, strange, judge(strange))}

    report = {
        "schema": SCHEMA,
        "model": describe_model(checkpoint.metadata, path),
        "environment": describe_environment(compute),
        "targets": {"false_alarm": false_alarm, "coverage": coverage},
        "in_distribution": {"source": source.name, **measured},
        "ood": ood_sections,
        "unreadable": describe_unreadable(extractor.unreadable),
    }
    if output:
        write_json(report, Path(output))
    return report


def _named(ood: Mapping[str, PathLike] | Sequence[PathLike] | PathLike) -> dict[str, PathLike]:
    if isinstance(ood, Mapping):
        return dict(ood)
    named: dict[str, PathLike] = {}
    for entry in [ood] if isinstance(ood, str | os.PathLike) else ood:
        text = os.fspath(entry)
        name, equals, source = text.partition("=")
        if not equals or not name or os.sep in name or os.path.lexists(text):
            name, source = _default_name(text), text
        if name in named:
            raise InputError(f"Two OOD sets are called '{name}'. Name them apart: --ood NAME={source}.")
        named[name] = os.path.expanduser(source)  # noqa: PTH111
    return named


def _default_name(text: str) -> str:
    """Return a folder's name or a file's stem. For a glob, it is the last folder before any wildcard."""
    if text == "-":
        return "stdin"
    path = Path(text.removeprefix("builtin:"))
    while not path.exists() and re.search(r"[*?\[]", str(path)):
        path = path.parent
    if path.is_dir():
        return path.name if path.name not in ("", "..") else path.resolve().name
    return path.stem.removesuffix(".tar")
