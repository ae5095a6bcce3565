"""Train every method on every task and network, and measure each as `rlle evaluate` does."""

from contextlib import nullcontext
from functools import partial
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from rlle.core.baselines import BASELINES
from rlle.experiments.bench import Bench, Outcome, Record
from rlle.experiments.protocols import compare_plots
from rlle.experiments.protocols.counting import Counted
from rlle.experiments.protocols.measuring import Task, measure
from rlle.experiments.recipe import Finetuning, Recipe, repulsion_of
from rlle.models.feature_cache import temporary_cache
from rlle.reports.documents import Document
from rlle.workflows.planning import BACKBONE_ONLY, SCRATCH_ONLY, merge_settings

# The settings of the network that the methods share.
_STAGE_ONE = {*BACKBONE_ONLY, *SCRATCH_ONLY, "epochs", "batch_size", "backbone_lr", "augment"}


class Comparison(Recipe):
    finetune: Finetuning = {}
    tasks: Annotated[dict[str, Task], Field(min_length=1)]
    networks: Annotated[dict[str, Finetuning], Field(min_length=1)]
    methods: Annotated[dict[str, Finetuning], Field(min_length=1)]
    baselines: tuple[Literal[tuple(BASELINES)], ...] = ()  # type: ignore[valid-type]
    """Measured on the models of `method: map`."""
    counted: dict[str, Counted] = {}

    def data_in_use(self) -> list[str]:
        settings = [self.finetune, *self.networks.values(), *self.methods.values()]
        settings += [task.finetune for task in self.tasks.values()]
        return [*(name for task in self.tasks.values() for name in task.data), *repulsion_of(*settings)]


def run(recipe: Comparison, bench: Bench) -> Outcome:
    outcome = Outcome()
    for task, network, method in product(recipe.tasks.values(), recipe.networks.values(), recipe.methods.values()):
        merge_settings(None, recipe.finetune | task.finetune | network | method)  # A slip should not cost hours.
    for task in recipe.tasks.values():
        task.check_corrupted()
    outcome.records += [Record("parameters", name, 0, each.parameters()) for name, each in recipe.counted.items()]
    for seed, (task_name, task), (network_name, network) in product(
        range(recipe.seeds), recipe.tasks.items(), recipe.networks.items()
    ):
        table, shared = f"{task_name}, {network_name}", recipe.finetune | task.finetune | network | {"seed": seed}
        outcome.captions[table] = f"`{shared.get('backbone')}` in `{shared.get('mode', 'auto')}` mode."
        with nullcontext() if shared.get("mode") == "heads" else temporary_cache():
            for name, method in recipe.methods.items():
                if method.get("members", 1) > 1 and shared.get("mode") != "scratch":
                    continue  # Members that start from the same weights are not the paper's deep ensemble.
                is_map = method.get("method") == "map" and method.get("members", 1) == 1
                baselines = recipe.baselines if is_map else ()
                data, title = [*task.data, *repulsion_of(shared | method)], f"{table}, seed {seed}"
                inputs = bench.inputs(data, task=task.model_dump(), settings=shared | method, baselines=baselines)
                cell = partial(_cell, bench, title, name, inputs, task, shared, method)
                rows = bench.cell(f"{title}, {name}", inputs, cell)
                outcome.records += [Record(table, row or name, seed, metrics) for row, metrics in rows.items()]
    outcome.plots = compare_plots.plots_of(outcome.records)
    return outcome


def _cell(
    bench: Bench, title: str, name: str, inputs: Document, task: Task, shared: dict[str, Any], method: dict[str, Any]
) -> Document:
    images, settings, base = bench.images[task.train], shared | method, None
    if settings.get("mode") == "scratch" and method.keys().isdisjoint({"members", *_STAGE_ONE}):
        # As in the paper, every method gets the same network, and all but `map` train new heads on it.
        base = _base(bench, title, task, shared)
        kept = {key: value for key, value in settings.items() if key not in _STAGE_ONE}
        settings = kept | {"model": base, "mode": "heads", "new_heads": True}
    if base and settings.get("method") == "map":
        return measure(bench, base, task, inputs["baselines"])
    model = bench.model(f"{title}, {name}", inputs, images, settings)
    rows = measure(bench, model, task, inputs["baselines"])
    model.unlink()
    return rows


def _base(bench: Bench, title: str, task: Task, shared: dict[str, Any]) -> Path:
    settings = {key: value for key, value in shared.items() if not key.startswith(("head", "repulsion"))}
    settings["method"] = "map"
    return bench.model(title, bench.inputs([task.train], settings=settings), bench.images[task.train], settings)
