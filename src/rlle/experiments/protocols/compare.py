"""Train every method on every task and network, and measure each as `rlle evaluate` does."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from rlle.core.baselines import BASELINES
from rlle.core.metrics import classification_metrics
from rlle.errors import InputError
from rlle.experiments.protocols.comparison_plots import plots_of
from rlle.experiments.protocols.counting import Counted
from rlle.experiments.protocols.measuring import TEMPERED, Rows, Task, measure
from rlle.experiments.recipe import Document, Finetuning, Recipe, repulsion_of
from rlle.experiments.runner import Measurement, Outcome, Runner
from rlle.experiments.trained import TrainedNetwork
from rlle.experiments.weight_rule import ChosenWeight, WeightRule
from rlle.finetuning.recipes import merge_settings
from rlle.inference.feature_cache import temporary_cache
from rlle.settings import FinetuneSettings
from rlle.settings.fields import Trait

# The settings of the network that the methods share.
_STAGE_ONE = FinetuneSettings.names_with(Trait.NEW_NETWORK) | FinetuneSettings.names_with(Trait.TRAINS_BACKBONE)


class Comparison(Recipe):
    finetune: Finetuning = {}
    tasks: Annotated[dict[str, Task], Field(min_length=1)]
    networks: Annotated[dict[str, Finetuning], Field(min_length=1)]
    methods: Annotated[dict[str, Finetuning], Field(min_length=1)]
    baselines: tuple[Literal[(*BASELINES, TEMPERED)], ...] = ()  # type: ignore[valid-type]
    """Measured on the models of `method: map`."""
    counted: dict[str, Counted] = {}
    one_network: bool = False
    """From scratch, every seed trains its heads on the first seed's network."""
    weight_rule: WeightRule | None = None
    """Chooses the repulsion weight of each row of `fs-rlle` that names none."""

    @model_validator(mode="after")
    def _holds_images_out(self) -> Self:
        for name, task in self.tasks.items():
            # Each seed would hold out other training images, which the shared network has seen.
            if (self.one_network or task.trained) and not task.val:
                raise ValueError(f"the seeds share a network, so tasks.{name} needs val: images that it never saw")
        return self

    def data_in_use(self) -> list[str]:
        settings = [self.finetune, *self.networks.values(), *self.methods.values()]
        settings += [task.finetune for task in self.tasks.values()]
        return [*(name for task in self.tasks.values() for name in task.data), *repulsion_of(*settings)]


def run(recipe: Comparison, runner: Runner) -> Outcome:
    outcome = Outcome()
    tables = [_Table(recipe, runner, *names) for names in product(recipe.tasks, recipe.networks)]
    for table in tables:
        table.check()  # A mistake should not cost hours.
    outcome.measurements += [
        Measurement("parameters", name, 0, each.parameters()) for name, each in recipe.counted.items()
    ]
    chosen: dict[str, dict[str, ChosenWeight]] = {}
    for seed, table in product(range(recipe.seeds), tables):
        outcome.captions[table.name] = table.caption
        with nullcontext() if table.backbone_outlives_seed else temporary_cache():
            if table.name not in chosen:
                chosen[table.name] = table.choose_weights()
            outcome.measurements += table.measure(seed, chosen[table.name])
    if recipe.weight_rule:
        outcome.curves["held_out_nll_cost"] = {
            table: {row: {str(weight): cost for weight, cost in each.costs.items()} for row, each in rows.items()}
            for table, rows in chosen.items()
        }
    outcome.plots = plots_of(outcome.measurements)
    return outcome


@dataclass(frozen=True)
class _Table:
    """One task on one network. Each method is a row."""

    recipe: Comparison
    runner: Runner
    task_name: str
    network_name: str

    @property
    def name(self) -> str:
        return f"{self.task_name}, {self.network_name}"

    @property
    def task(self) -> Task:
        return self.recipe.tasks[self.task_name]

    @property
    def shared(self) -> dict[str, Any]:
        return self.recipe.finetune | self.task.finetune | self.recipe.networks[self.network_name]

    @property
    def methods(self) -> dict[str, dict[str, Any]]:
        wanted = self.task.methods or self.recipe.methods
        return {name: each for name, each in self.recipe.methods.items() if name in wanted and self._can_train(each)}

    @property
    def from_scratch(self) -> bool:
        return self.shared.get("mode") == "scratch"

    @property
    def trained(self) -> TrainedNetwork | None:
        return self.task.trained if self.from_scratch else None

    @property
    def backbone_outlives_seed(self) -> bool:
        is_shared = self.from_scratch and self.recipe.one_network
        return self.shared.get("mode") == "heads" or is_shared or self.trained is not None

    @property
    def caption(self) -> str:
        if self.trained:
            return f"New heads on the published network `{self.trained.remote.name}`."
        return f"`{self.shared.get('backbone')}` in `{self.shared.get('mode', 'auto')}` mode."

    def check(self) -> None:
        for method in self.methods.values():
            merge_settings(None, self.shared | method)
        self.task.check_corrupted()
        if self.trained:
            self.trained.file(self.runner.images.root)

    def choose_weights(self) -> dict[str, ChosenWeight]:
        """Apply the recipe's rule with the first seed. The other seeds take the same weights."""
        chosen = {}
        for name, method in self.methods.items():
            settings = merge_settings(None, self.shared | method)
            is_open = settings.method in (None, "fs-rlle") and settings.repulsion_weight is None
            if self.recipe.weight_rule and is_open:
                chosen[name] = self._choose_weight(self.recipe.weight_rule, name, method)
        return chosen

    def measure(self, seed: int, chosen: dict[str, ChosenWeight]) -> list[Measurement]:
        measurements = []
        for name, method in self.methods.items():
            weight = chosen[name].weight if name in chosen else None
            stated = {"repulsion_weight": weight} if weight else {}
            for row, metrics in self._measured(name, method | stated, seed).items():
                measurements.append(Measurement(self.name, row or name, seed, metrics | stated))
        return measurements

    def _can_train(self, method: dict[str, Any]) -> bool:
        # Members that start from the same weights are not the paper's deep ensemble.
        return method.get("members", 1) == 1 or (self.from_scratch and not self.trained)

    def _choose_weight(self, rule: WeightRule, name: str, method: dict[str, Any]) -> ChosenWeight:
        unrepelled = {key: value for key, value in method.items() if not key.startswith("repulsion")}
        reference = self._held_out_nll("no repulsion", unrepelled | {"method": "lle"})

        def cost_of(weight: float) -> float:
            return self._held_out_nll(f"{name} at {weight:g}", method | {"repulsion_weight": weight}) - reference

        return rule.choose(cost_of)

    def _held_out_nll(self, name: str, method: dict[str, Any]) -> float:
        title = f"{self.name}, choosing weights, {name}"
        inputs = self._inputs(self.task.training_data, method, seed=0, trained=self._trained_inputs)

        def compute() -> Document:
            images = self.runner.images[self.task.train]
            result = self.runner.finetune(title, inputs, images, self._settings(method, 0), val=self.task.val)
            result.path.unlink()
            if result.calibrated.labels is None:
                raise InputError("weight_rule needs held-out images with labels. Name such images as the task's val.")
            return classification_metrics(result.calibrated.raw, result.calibrated.labels)

        return float(self.runner.cell(title, inputs, compute)["nll"])

    def _measured(self, name: str, method: dict[str, Any], seed: int) -> Rows:
        is_map = method.get("method") == "map" and method.get("members", 1) == 1
        baselines = self.recipe.baselines if is_map else ()
        is_base = is_map and self._shares_network(method)
        seed = self._network_seed(seed) if is_base else seed
        title = f"{self.name}, seed {seed}, {name}"
        inputs = self._inputs(self.task.data, method, seed, task=self.task.model_dump(), baselines=baselines)

        def compute() -> Document:
            if is_base:
                return measure(self.runner, self._base(seed), self.task, baselines)
            images = self.runner.images[self.task.train]
            model = self.runner.model(title, inputs, images, self._settings(method, seed), self.task.val)
            rows = measure(self.runner, model, self.task, baselines)
            model.unlink()
            return rows

        return self.runner.cell(title, inputs, compute)

    def _inputs(self, data: Sequence[str], method: dict[str, Any], seed: int, **others: object) -> Document:
        settings = self.shared | method | {"seed": seed}
        data = [*data, *repulsion_of(settings)]
        return self.runner.inputs(data, settings=settings, network_seed=self._network_seed(seed), **others)

    def _shares_network(self, method: dict[str, Any]) -> bool:
        """As in the paper, every method gets the same network, and all but `map` train new heads on it."""
        return self.from_scratch and method.keys().isdisjoint({"members", *_STAGE_ONE})

    def _network_seed(self, seed: int) -> int:
        return 0 if self.recipe.one_network or self.trained else seed

    def _settings(self, method: dict[str, Any], seed: int) -> dict[str, Any]:
        """Return the settings of `finetune` for one row. If it needs the shared network, that is trained first."""
        settings = self.shared | method | {"seed": seed}
        if not self._shares_network(method):
            return settings
        for_heads = {key: value for key, value in settings.items() if key not in _STAGE_ONE}
        return for_heads | {"model": self._base(self._network_seed(seed)), "mode": "heads", "new_heads": True}

    def _base(self, seed: int) -> Path:
        """Return the shared network, with one head."""
        runner, task, title = self.runner, self.task, f"{self.name}, seed {seed}"
        if self.trained and task.val:
            inputs = runner.inputs(task.training_data, trained=self._trained_inputs)
            return runner.trained_model(title, inputs, self.trained, task.train, task.val)
        settings = {key: value for key, value in self.shared.items() if not key.startswith(("head", "repulsion"))}
        settings |= {"method": "map", "seed": seed}
        inputs = runner.inputs(task.training_data, settings=settings)
        return runner.model(title, inputs, runner.images[task.train], settings, task.val)

    @property
    def _trained_inputs(self) -> Document | None:
        return self.trained.model_dump() if self.trained else None
