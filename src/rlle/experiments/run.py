"""`rlle run`."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Unpack

from rlle.data.outputs import check_outputs
from rlle.errors import InputError
from rlle.experiments.images import ImageSets
from rlle.experiments.protocols import active, budget, compare, toy
from rlle.experiments.recipe import FULL, Recipe, checked, find_experiment, read_experiment
from rlle.experiments.runner import Outcome, Runner
from rlle.experiments.tables import check_claims, summarise, to_markdown
from rlle.reports.documents import describe_environment, write_json
from rlle.reports.figures import write_plots
from rlle.reports.schema import SCHEMA, RunReport
from rlle.runtime.events import log
from rlle.runtime.files import write_output
from rlle.runtime.ranks import require_single_process
from rlle.settings import RuntimeSettings
from rlle.settings.fields import PathLike
from rlle.settings.keywords import RuntimeOptions

# Each protocol's schema, and the function that runs it.
PROTOCOLS: dict[str, tuple[type[Recipe], Callable[[Any, Runner], Outcome]]] = {
    "compare": (compare.Comparison, compare.run),
    "active": (active.ActiveLearning, active.run),
    "budget": (budget.Budget, budget.run),
    "toy": (toy.Toy, toy.run),
}


def run(
    recipe: PathLike,
    *,
    preset: str = FULL,
    data: PathLike | None = None,
    overrides: Sequence[str] = (),
    output: PathLike | None = None,
    **runtime: Unpack[RuntimeOptions],
) -> RunReport:
    """Run a shipped experiment, or one in a YAML file; write its JSON, Markdown and plots, and return the report.

    Cells that an earlier run finished in the same `output` folder are not run again.

    Args:
        recipe: The name of a shipped experiment, or a YAML file.
        preset: `full` for the published protocol, or the smaller `cpu` or `reduced`.
        data: A folder with local copies of the data sets, to use in place of downloads.
        overrides: Changes to the recipe, each as KEY=VALUE.
        output: The folder for the results. By default it is under rlle-runs.
        **runtime: `device`, `precision`, `batch_size` and `workers`, as for `finetune`.
    """
    started, path = time.monotonic(), find_experiment(recipe)
    require_single_process("run")
    overrides = [overrides] if isinstance(overrides, str) else list(overrides)
    values = read_experiment(path, preset, overrides)
    if (name := str(values["protocol"])) not in PROTOCOLS:
        raise InputError(f"There is no protocol '{name}'. Use {', '.join(PROTOCOLS)}.")
    schema, protocol = PROTOCOLS[name]
    settings = checked(schema, values, str(recipe))
    folder = Path(output or Path("rlle-runs", path.stem if preset == FULL else f"{path.stem}-{preset}")).expanduser()
    check_outputs([folder / "results.json", folder / "results.md"])
    if data and not Path(data).expanduser().is_dir():
        raise InputError(f"--data {data} is not a folder. Name the one that holds the local copies.")
    images = ImageSets(settings.data, Path(data).expanduser() if data else None)
    images.check(settings.data_in_use())
    runner = Runner(folder, images, RuntimeSettings.checked(runtime))

    with _without_repeats():
        outcome = protocol(settings, runner)
    if runner.reused:
        log.info("%d finished cells were taken from %s.", len(runner.reused), folder / "cells")
    tables = summarise(outcome, settings)
    report: RunReport = {
        "schema": SCHEMA,
        "name": path.stem,
        "preset": preset,
        "overrides": overrides,
        "folder": str(folder),
        "environment": describe_environment(runner.compute),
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
    """An experiment trains hundreds of models. Log only each cell's name, and each kind of warning once."""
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
