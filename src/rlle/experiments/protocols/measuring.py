"""The paper's metrics for one model on one task. NLL and ECE are at temperature 1, except in one row."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean

from torch import Tensor
from torch.special import entr

from rlle.checkpoints.checkpoint import Checkpoint
from rlle.core.baselines.laplace import LastLayerLaplace
from rlle.core.metrics import classification_metrics, detection_metrics
from rlle.core.uncertainty import log_probabilities
from rlle.data.corruptions import SEVERITIES
from rlle.data.corruptions.sets import CorruptedSets, check_published, made_from, read_published
from rlle.data.items import Item
from rlle.data.labels import label_tensor, without_labels
from rlle.experiments.recipe import Finetuning, RecipeSection
from rlle.experiments.runner import Runner
from rlle.experiments.trained import TrainedNetwork
from rlle.inference.baselines import fit_baselines, reference_of
from rlle.inference.scorer import ScoredImages
from rlle.runtime.events import progress
from rlle.settings.fields import Count

GENERATED = "generated"
TEMPERED = "map + temperature"
_OWN = ""  # The model's row, among those of its baselines.

# Each row's metrics.
Rows = dict[str, dict[str, float]]


class Task(RecipeSection):
    """The sets that a model learns from and is measured on, by their names in `data`."""

    train: str
    test: str
    val: str | None = None
    """The held-out images, in place of a share of `train`."""
    ood: tuple[str, ...] = ()
    near: str | None = None
    clear: str | None = None
    """What the OOD sets are told from, if not `test`."""
    ambiguous: str | None = None
    corrupted: str | None = None
    """As for `evaluate --corrupted`, or `generated`."""
    corruption_images: Count | None = None
    finetune: Finetuning = {}
    methods: tuple[str, ...] = ()
    """The rows of its tables. By default, all the recipe's."""
    trained: TrainedNetwork | None = None
    """A published network, in place of the one that would be trained from scratch."""

    @property
    def training_data(self) -> list[str]:
        return [name for name in (self.train, self.val) if name]

    @property
    def data(self) -> list[str]:
        measured = (self.test, *self.ood, self.near, self.clear, self.ambiguous)
        return [*self.training_data, *(name for name in measured if name)]

    def check_corrupted(self) -> None:
        if self.corrupted and self.corrupted != GENERATED:
            check_published(self.corrupted)


def measure(runner: Runner, model: Path, task: Task, baselines: Sequence[str]) -> Rows:
    scorer = runner.scorer(model)
    checkpoint = scorer.checkpoint
    training = scorer.features(runner.images[task.train], task.train, "Training images") if baselines else None
    fitted = fit_baselines([name for name in baselines if name != TEMPERED], checkpoint, training)
    rows: Rows = defaultdict(dict)
    predictives: dict[str, Callable[[Tensor], Tensor]] = {
        _OWN: lambda features: checkpoint.classify(features).log_probs
    }
    if "laplace" in baselines:
        posterior = LastLayerLaplace(reference_of(checkpoint, training))
        predictives["laplace"] = lambda features: posterior.predict(features.double())[0].clamp_min(1e-300).log()
    if TEMPERED in baselines:
        predictives[TEMPERED] = partial(_tempered, checkpoint)
        fitted[TEMPERED] = lambda features: entr(_tempered(checkpoint, features).exp()).sum(1)

    def quality(items: Sequence[Item], title: str | None) -> Rows:
        features = scorer.features(items, task.test, title)
        labels = label_tensor(features.items, scorer.classes)
        if labels is None:
            return {}
        figures = {
            row: classification_metrics(predict(features.values), labels) for row, predict in predictives.items()
        }
        return {row: {key: each[key] for key in ("accuracy", "nll", "ece")} for row, each in figures.items()}

    def scored(name: str) -> ScoredImages:
        return scorer.score_set(scorer.features(without_labels(runner.images[name]), name, name), name, fitted)

    parts = [quality(runner.images[task.test], task.test)]
    if task.clear:
        on_clear = quality(runner.images[task.clear], task.clear)
        parts.append({row: {"clear_accuracy": metrics["accuracy"]} for row, metrics in on_clear.items()})
    if task.ood or task.near:
        strange, known = {name: scored(name) for name in task.ood}, scored(task.clear or task.test)
        parts.append(_detection(checkpoint, known, strange, ""))
        if task.ambiguous:
            parts.append(_detection(checkpoint, scored(task.ambiguous), strange, "ambiguous_"))
        if task.near:
            parts.append(_detection(checkpoint, known, {task.near: scored(task.near)}, "near_"))
    if task.corrupted:
        parts.append(_under_corruption(_corrupted_sets(runner, task, checkpoint), quality))
    for part in parts:
        for row, metrics in part.items():
            rows[row] |= metrics
    return rows


def _tempered(checkpoint: Checkpoint, features: Tensor) -> Tensor:
    """Return log-probabilities at the temperature that was fitted on the held-out images (Guo et al., 2017)."""
    assert checkpoint.calibration is not None
    return log_probabilities(checkpoint.classify(features).log_probs / checkpoint.calibration.temperature)


def _detection(checkpoint: Checkpoint, known: ScoredImages, strange: dict[str, ScoredImages], prefix: str) -> Rows:
    """Average over the OOD sets. As in the paper, an ensemble's score is its mutual information."""
    rows: Rows = defaultdict(dict)
    own = {"epistemic": (_OWN, prefix)} if checkpoint.classifier.heads.count > 1 else {}
    if checkpoint.landmarks:  # A published network has none, so it lacks rlle's default score.
        own["novelty"] = (_OWN, f"{prefix}novelty_")
    places = own | {name: (name, prefix) for name in known.baselines}
    for score, (row, start) in places.items() if strange else ():
        by_set = {name: detection_metrics(known.scores[score], each.scores[score]) for name, each in strange.items()}
        for key, metric in (("auroc", "auroc"), ("aupr", "aupr_out")):
            rows[row][start + key] = fmean(figures[metric] for figures in by_set.values())
        rows[row] |= {f"{start}auroc.{name}": figures["auroc"] for name, figures in by_set.items()}
    return rows


def _corrupted_sets(runner: Runner, task: Task, checkpoint: Checkpoint) -> CorruptedSets:
    clean, classifier = runner.images[task.test], checkpoint.classifier
    if task.corrupted == GENERATED:
        side = classifier.preprocessing.finest_side
        return made_from(clean, task.test, limit=task.corruption_images or len(clean), side=side)
    return read_published(str(task.corrupted), classifier.classes, clean, limit=task.corruption_images)


def _under_corruption(sets: CorruptedSets, quality: Callable[[Sequence[Item], None], Rows]) -> Rows:
    """Average over the corruptions, by severity and in all. Severity 0 is the same number of clean images."""
    cells = {0: [quality(sets.clean, None)]}
    with progress("Corrupted images", len(SEVERITIES) * len(sets.corruptions), "sets") as advance:
        for severity in SEVERITIES:
            cells[severity] = []
            for name in sets.corruptions:
                cells[severity].append(quality(sets.items(name, severity), None))
                advance(1)
    rows: Rows = defaultdict(dict)
    for row, metrics in cells[0][0].items():
        for key in metrics:
            means = {severity: fmean(cell[row][key] for cell in group) for severity, group in cells.items()}
            rows[row] |= {f"{key}.{severity}": mean for severity, mean in means.items()}
            rows[row][f"corrupted_{key}"] = fmean(means[severity] for severity in SEVERITIES)
    return rows
