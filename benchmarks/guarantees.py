"""Measure the stated rates on real features, over many random draws.

    pip install '.[benchmarks]'
    python benchmarks/guarantees.py DATA [--only PART...] [--draws 200]

DATA holds {clothing,grocery,aerial}/{train,test}, food27/{train,test}.parquet and objects. Features are computed once,
and every draw goes through the functions that the commands call.
"""

import argparse
import logging
import warnings
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from mapie.risk_control import BinaryClassificationController, precision
from torch import Tensor

import rlle
from rlle.checkpoints.checkpoint import Checkpoint
from rlle.checkpoints.storage import load_checkpoint
from rlle.checkpoints.table import ImageTable, Role, Row
from rlle.core.calibration import temper
from rlle.core.drift import class_mix, unfamiliarity
from rlle.core.kinds import Kind
from rlle.core.verdicts import Decisions, find_thresholds
from rlle.data.corruptions import CorruptedItem
from rlle.data.items import Item
from rlle.data.labels import label_tensor
from rlle.data.opening import open_source
from rlle.data.repulsion import SamplerInputs, open_repulsion
from rlle.finetuning.calibration import calibrated_on
from rlle.finetuning.fit import fit_and_calibrate
from rlle.finetuning.plan import make_plan
from rlle.finetuning.roles import cross_fitted, with_holdout
from rlle.finetuning.rows import rows_for
from rlle.finetuning.sources import Listed
from rlle.finetuning.start import with_untrained_heads
from rlle.finetuning.task import Task
from rlle.inference.extractor import Extractor
from rlle.inference.features import Features
from rlle.runtime.device import choose_compute
from rlle.settings import DEFAULT_BACKBONE, DriftSettings, FinetuneSettings, RuntimeSettings, Targets

BATCH, DRIFT_SEEDS, LEVEL = 100, 2, DriftSettings().level
COMPUTE = choose_compute(RuntimeSettings())
FOOD = {"backbone": "resnet18.a1_in1k", "image_size": 96, "resolution": 64}
FOOD_CLASSES = 4


def trained(folder: Path, **options: object) -> Checkpoint:
    with TemporaryDirectory() as work:
        rlle.finetune(**{"backbone": DEFAULT_BACKBONE, **options}, data=folder, mode="heads", output=f"{work}/model")
        return load_checkpoint(Path(work, "model"))


def features_of(checkpoint: Checkpoint, items: Iterable[Item]) -> Features:
    return Extractor(checkpoint.classifier, COMPUTE).extract(list(items), None)


def recalibrated(checkpoint: Checkpoint, features: Tensor, labels: Tensor | None) -> Checkpoint:
    classes = checkpoint.classifier.classes
    names = [None] * len(features) if labels is None else [classes[label] for label in labels.tolist()]
    rows = [Row(digest=b"%d" % at, role=Role.HELD_OUT, group=b"%d" % at, label=name) for at, name in enumerate(names)]
    prediction = replace(checkpoint, calibration=None).predict(features)
    return calibrated_on(checkpoint, prediction, rows, checkpoint.table, with_labels=True).checkpoint


def decided(model: Checkpoint, features: Tensor, **targets: object) -> Decisions:
    thresholds = find_thresholds(model.calibration, len(model.classifier.classes), Targets(**targets))
    return thresholds.decide(model.predict(features))


class Food:
    """Four classes with about a thousand images each: enough to draw many training sets, and to know a true rate."""

    def __init__(self, data: Path) -> None:
        self._start = trained(data / "food27/test.parquet", **FOOD, head_steps=1, holdout=0.1, method="lle")
        self.classes = self._start.classifier.classes[:FOOD_CLASSES]
        items = (item for part in ("train", "test") for item in open_source(data / f"food27/{part}.parquet"))
        self.images = features_of(self._start, (item for item in items if item.label in self.classes)).without_repeats()
        self.labels = label_tensor(self.images.items, self.classes)
        generated = open_repulsion("builtin:generated")()(SamplerInputs([], FOOD["image_size"], 128, 0))
        self._repulsion = features_of(self._start, generated.items)

    def draw(self, counts: Iterable[int]) -> np.ndarray:
        chosen = np.zeros(len(self.images), bool)
        for label, count in enumerate(counts):
            rows = (self.labels == label).nonzero()[:, 0]
            chosen[rows[torch.randperm(len(rows))[:count]]] = True
        return chosen

    def fit(self, chosen: np.ndarray, seed: int, *, out_of_fold: bool) -> Checkpoint:
        """Run `finetune`'s steps from the split on. The heads get few, large steps, since this is done so often."""
        images = self.images.where(chosen)
        settings = FinetuneSettings(backbone=FOOD["backbone"], mode="heads", seed=seed, head_steps=100, head_lr=0.02)
        task = Task(Listed(images.items, []), tuple(self.classes), Kind.CLASSIFIER, self._start)
        plan = make_plan(settings, task, COMPUTE)
        rows = list(rows_for(images, Role.TRAINING))
        if out_of_fold:
            rows = cross_fitted(rows, self.classes)
        else:
            rows = with_holdout(rows, self.classes, plan.holdout, seed, ImageTable())
        table = ImageTable(rows).with_repulsion("generated", rows_for(self._repulsion, Role.REPULSION))
        model = with_untrained_heads(self._start, self.classes, plan.heads, seed)
        model = replace(model, novelty=plan.novelty, training=self._start.training)
        return fit_and_calibrate(model, table, plan.head_settings, COMPUTE.device).calibrated.checkpoint


def measure_error_target(data: Path, draws: int) -> None:
    """The test images are the population, so a bar's true error is known. Other verdicts are set not to interfere."""
    print("| Task, calibration images | `--max-error` | rlle: held, automated | MAPIE: held, automated |")
    print("|---|---|---|---|")
    for task, count, target in (("clothing", 500, 0.02), ("aerial", 2000, 0.01), ("grocery", 500, 0.05)):
        checkpoint = replace(trained(data / task / "train"), novelty="total", landmarks=None, calibration=None)
        test = features_of(checkpoint, open_source(data / task / "test"))
        labels, prediction = label_tensor(test.items, checkpoint.classifier.classes), checkpoint.predict(test.values)
        right, results = (prediction.labels == labels).numpy(), []
        for _ in range(draws):
            rows = torch.randint(len(test), (count,))
            model = recalibrated(checkpoint, test.values[rows], labels[rows])
            ours = decided(model, test.values, max_error=target, coverage=0.01, false_alarm=1e-6).verdicts
            confidence = temper(prediction.log_probs, model.calibration.temperature).amax(1).exp().numpy()
            accepted = np.array(ours) == "ok", confidence >= mapie_bar(confidence[rows], right[rows], target)
            results.append([((~right[ok]).sum() <= target * ok.sum(), ok.mean()) for ok in accepted])
        cells = " | ".join(f"{held:.1%}, {share:.1%}" for held, share in np.mean(results, 0))
        print(f"| {task}, {count:,} | {target:g} | {cells} |", flush=True)


def mapie_bar(confidence: np.ndarray, right: np.ndarray, target: float) -> float:
    """Accepting an image is predicting that it is right, so the error among the accepted is one less the precision."""
    controller = BinaryClassificationController(
        lambda scores: np.hstack([1 - scores, scores]), precision, 1 - target, Targets().error_confidence
    )
    with warnings.catch_warnings(action="ignore"):
        controller.calibrate(confidence[:, None], right.astype(int))
    return min(controller.valid_predict_params, default=np.inf)


def measure_small_data(data: Path, draws: int) -> None:
    """Each draw trains on 80 fresh images a class, and is measured on all the others."""
    food, rates = Food(data), defaultdict(list)
    for seed in range(draws):
        chosen = food.draw([80] * FOOD_CLASSES)
        for title, out_of_fold in (("Out of fold, the default", True), ("`--holdout 0.15`", False)):
            found = decided(food.fit(chosen, seed, out_of_fold=out_of_fold), food.images.values[~chosen])
            covered = found.label_sets.gather(1, food.labels[~chosen, None]).double().mean()
            rates[title].append([found.verdicts.count("unknown") / len(found.verdicts), covered])
    print("| 80 images a class | False alarms | Coverage |\n|---|---|---|")
    print_rates(rates)


def print_rates(rows: dict[str, list[list[float]]]) -> None:
    for title, figures in rows.items():
        cells = ["" if np.isnan(x[0]) else f"{x.mean():.1%} ± {100 * x.std():.2f}" for x in np.array(figures).T]
        print(f"| {title} | {' | '.join(cells)} |")


def measure_calibrate(data: Path, draws: int) -> None:
    checkpoint = trained(data / "grocery/train")
    test = features_of(checkpoint, list(open_source(data / "grocery/test")))
    labels, rows = label_tensor(test.items, checkpoint.classifier.classes), defaultdict(list)
    for _ in range(draws):
        first, second = torch.randperm(len(test)).chunk(2)
        for title, model in (
            ("As `finetune` left it", checkpoint),
            ("After `calibrate`, labelled", recalibrated(checkpoint, test.values[first], labels[first])),
            ("After `calibrate`, unlabelled", recalibrated(checkpoint, test.values[first], None)),
        ):
            decisions = decided(model, test.values[second])
            sets = decisions.label_sets
            covered = np.nan if sets is None else sets[range(len(second)), labels[second]].double().mean()
            rows[title].append([decisions.verdicts.count("unknown") / len(second), covered])
    print("| Grocery, on the other half of the test images | False alarms | Coverage |\n|---|---|---|")
    print_rates(rows)


def measure_drift(data: Path, draws: int) -> None:
    """Calibration images are drawn in two ways: out of fold from train/, and from the rest of test/."""
    items, alarms = list(open_source(data / "clothing/test")), defaultdict(lambda: defaultdict(list))
    for seed in range(DRIFT_SEEDS):
        checkpoint = trained(data / "clothing/train", seed=seed)
        side, test = checkpoint.classifier.preprocessing.short_side, features_of(checkpoint, items)
        objects = features_of(checkpoint, list(open_source(data / "objects"))).values
        blurred = {
            severity: features_of(
                checkpoint, [CorruptedItem("", None, i, "gaussian_blur", severity, side) for i in items]
            )
            for severity in (1,)
        }
        labels = label_tensor(test.items, checkpoint.classifier.classes)
        for _ in range(draws // DRIFT_SEEDS):
            held, rest = torch.randperm(len(test)).tensor_split([len(test) // 2])
            rows, strange = rest[:BATCH], objects[torch.randperm(len(objects))[: BATCH // 5]]
            favour = torch.where(torch.randperm(len(checkpoint.classifier.classes)) < 2, 6.0, 1.0)
            batches = {
                "Unchanged": test.values[rows],
                "Two classes six times as likely": test.values[rest[favour[labels[rest]].multinomial(BATCH)]],
                "One fifth `objects`": torch.cat([test.values[rows[len(strange) :]], strange]),
                **{f"Blurred, severity {severity}": each.values[rows] for severity, each in blurred.items()},
            }
            for origin, model in (("test", recalibrated(checkpoint, test.values[held], None)), ("train", checkpoint)):
                reference, classes = model.calibration.scores["novelty"].numpy(), model.calibration.predicted.numpy()
                for title, batch in batches.items():
                    found = model.predict(batch)
                    p_value = unfamiliarity(reference, classes, found.novelty.numpy(), found.labels.numpy()).p_value
                    alarms[title][origin].append(p_value <= LEVEL)
                    if origin == "test":
                        alarms[title]["mix"].append(class_mix(classes, found.labels.numpy()).p_value <= LEVEL)
    print("| Batch of 100 | Drift, calibrated on test/ | Drift, on train/ | Class mix changed |\n|---|---|---|---|")
    for title, found in alarms.items():
        print(f"| {title} | {' | '.join(f'{np.mean(found[key]):.1%}' for key in ('test', 'train', 'mix'))} |")


PARTS = {
    "error": measure_error_target,
    "small": measure_small_data,
    "calibrate": measure_calibrate,
    "drift": measure_drift,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--draws", type=int, default=200)
    arguments = parser.parse_args()
    logging.getLogger("rlle").setLevel(logging.ERROR)
    for part in arguments.only:
        torch.manual_seed(0)
        PARTS[part](arguments.data, arguments.draws)
        print(flush=True)


if __name__ == "__main__":
    main()
