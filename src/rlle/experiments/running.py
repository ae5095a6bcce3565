"""`rlle run`."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Unpack

from rlle.config import PathLike, RuntimeOptions, RuntimeSettings
from rlle.errors import InputError
from rlle.experiments.bench import Bench
from rlle.experiments.images import ImageSets
from rlle.experiments.protocols import protocol_of
from rlle.experiments.recipe import FULL, checked, find_experiment, read_experiment
from rlle.experiments.tables import check_claims, summarise, to_markdown
from rlle.reports.documents import SCHEMA, Document, describe_environment, write_json
from rlle.reports.figures import write_plots
from rlle.runtime.events import log
from rlle.runtime.files import check_outputs, write_output
from rlle.runtime.ranks import require_alone


def run(
    recipe: PathLike,
    *,
    preset: str = FULL,
    data: PathLike | None = None,
    overrides: Sequence[str] = (),
    output: PathLike | None = None,
    **runtime: Unpack[RuntimeOptions],
) -> Document:
    """Run a shipped experiment, or one in a YAML file; write its JSON, Markdown and plots, and return the report.

    `overrides` are as for --set. Cells that an earlier run finished in the same `output` folder are not run again.
    """
    started, path = time.monotonic(), find_experiment(recipe)
    require_alone("run")
    overrides = [overrides] if isinstance(overrides, str) else list(overrides)
    values = read_experiment(path, preset, overrides)
    protocol = protocol_of(values["protocol"])
    settings = checked(protocol.schema, values, str(recipe))
    folder = Path(output or Path("rlle-runs", path.stem if preset == FULL else f"{path.stem}-{preset}")).expanduser()
    check_outputs([folder / "results.json", folder / "results.md"])
    if data and not Path(data).expanduser().is_dir():
        raise InputError(f"--data {data} is not a folder. Name the one that holds the local copies.")
    images = ImageSets(settings.data, Path(data).expanduser() if data else None)
    images.check(settings.data_in_use())
    bench = Bench(folder, images, RuntimeSettings.checked(runtime))

    with _without_repeats():
        outcome = protocol.run(settings, bench)
    if bench.reused:
        log.info("%d finished cells were taken from %s.", bench.reused, folder / "cells")
    tables = summarise(outcome, settings)
    report = {
        "schema": SCHEMA,
        "name": path.stem,
        "preset": preset,
        "overrides": overrides,
        "folder": str(folder),
        "environment": describe_environment(bench.compute),
        "recipe": settings.model_dump(mode="json"),
        "data": images.describe(settings.data_in_use()),
        "local_copies": images.local_sizes(settings.data_in_use()),
        "tables": tables,
        "claims": list(check_claims(settings.claims, tables)),
        "curves": outcome.curves,
        "plots": [f"{plot.name}.png" for plot in outcome.plots],
        "seconds": round(time.monotonic() - started, 1),
    }
    write_plots(outcome.plots, folder)
    write_output(folder / "results.md", to_markdown(report, outcome.plots).encode(errors="backslashreplace"))
    write_json(report, folder / "results.json")
    return report


@contextmanager
def _without_repeats() -> Iterator[None]:
    """Of the notes of hundreds of workflows, keep each cell's name, and each kind of warning once."""
    said: set[str] = set()

    def is_news(record: logging.LogRecord) -> bool:
        if record.levelno < logging.WARNING:
            return hasattr(record, "heading")
        is_first = record.msg not in said
        said.add(record.msg)
        return is_first

    log.addFilter(is_news)
    try:
        yield
    finally:
        log.removeFilter(is_news)
