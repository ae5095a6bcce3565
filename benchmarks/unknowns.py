"""How many unknown objects the defaults catch, alone and after examples, beside pytorch-ood on the same features.

    pip install '.[benchmarks]'
    python benchmarks/unknowns.py DATA [--backbone NAME] [--precision int8] [--seeds 3]

DATA holds {clothing,grocery,steel,aerial}/{train,test,unseen}, objects and scenes. Each figure is a mean over the
tasks. An image that a model was given is never measured.
"""

from pathlib import Path

import numpy as np
import peers
from sklearn.metrics import roc_auc_score
from tables import TASKS, Bench, Figures, run, shuffled
from torch import Tensor

import rlle
from rlle.data.items import FileItem
from rlle.data.labels import label_tensor
from rlle.inference.features import Features
from rlle.inference.scorer import Scorer
from rlle.settings import ScorerSettings

EXAMPLES = 30


def features_of(scorer: Scorer, files: list[Path]) -> Features:
    return scorer.features([FileItem(str(file), file.parent.name) for file in files], "images", None)


def detection(title: str, task: str, known: Tensor, near: Tensor, far: Tensor) -> Figures:
    def auroc(strange: Tensor) -> float:
        return 100 * roc_auc_score([0] * len(known) + [1] * len(strange), np.concatenate([known, strange]))

    yield title, "Near", auroc(near)
    yield title, "Caught", 100 * float((near > known.quantile(0.95)).double().mean())
    yield title, "Far", auroc(far)
    yield title, task, auroc(near)


def unknowns(bench: Bench, seed: int) -> Figures:
    model = bench.work / "model.safetensors"
    taught = bench.work / "taught.safetensors"
    for task in TASKS:
        rlle.finetune(**bench.options, data=bench.data / task / "train", seed=seed, output=model)
        scorer = Scorer.from_settings(ScorerSettings(model=str(model)))
        unseen = shuffled(bench.files(f"{task}/unseen/**/*"), seed)
        train, test, near, far = (
            features_of(scorer, files)
            for files in (
                bench.files(f"{task}/train/*/*"),
                bench.files(f"{task}/test/*/*"),
                unseen,
                bench.files("objects/**/*", "scenes/**/*"),
            )
        )
        predictions = [scorer.predict(images) for images in (test, near, far)]
        for name in ("novelty", "epistemic"):
            yield from detection(f"`{name}`", task, *(each.scores[name] for each in predictions))
        scored = scorer.score_set(test, task)
        yield "`novelty`", "Accuracy", 100 * float(scored.correct.double().mean())
        yield "`novelty`", "False alarms", 100 * float(scored.unknown.double().mean())
        yield "`novelty`", "`ok`", 100 * float(scored.ok.double().mean())

        labels = label_tensor(train.items, scorer.classes)
        head = peers.linear_head(train.values, labels, seed)
        for name, score in peers.pytorch_ood_scores(head, train.values, labels).items():
            yield from detection(
                f"pytorch-ood's {name}", task, *(score(each.values).detach() for each in (test, near, far))
            )

        rlle.teach(bench.table(dict.fromkeys(unseen[:EXAMPLES], "unknown")), model=model, output=taught)
        rest = near.at(range(EXAMPLES, len(near)))
        scorer = Scorer.from_settings(ScorerSettings(model=str(taught)))
        title = f"With {EXAMPLES} examples: "
        yield from detection(f"{title}`novelty`", task, *(scorer.predict(each).novelty for each in (test, rest, far)))
        exposed = peers.outlier_exposure(train.values, labels, near.values[:EXAMPLES], seed)
        yield from detection(f"{title}outlier exposure", task, *(exposed(each.values) for each in (test, rest, far)))


if __name__ == "__main__":
    run(__doc__, {"unknowns": unknowns})
