"""A classifier that is already trained: what rlle adds to it, beside pytorch-ood on the same images.

    pip install pytorch-ood
    python benchmarks/own_network.py DATA --cifar10 FOLDER --cifar100 FOLDER --tiny-imagenet FOLDER

The networks are two published CIFAR ResNets, and a ResNet-18 that a plain loop finetunes on clothing. The CIFAR folders
hold train/ and test/. Outlier exposure finetunes the whole network, with the images and the steps of rlle's branch.
On two cores, a seed takes about half an hour.

--develop measures on other images, for choosing defaults: other test images of CIFAR, unknowns from the other CIFAR's
training images or from two classes held out of clothing's, and aerial and grocery as far unknowns.
"""

import argparse
import copy
import logging
import os
import random
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median
from tempfile import TemporaryDirectory

import numpy as np
import timm
import torch
import yaml
from peers import pytorch_ood_scores
from plain import timed
from pytorch_ood.loss import OutlierExposureLoss
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn

import rlle
from rlle.checkpoints.checkpoint import Checkpoint
from rlle.checkpoints.storage import save_checkpoint
from rlle.core.heads import heads_around
from rlle.data.images.augmentation import augment
from rlle.data.items import FileItem
from rlle.data.loading.loader import Loader
from rlle.experiments.trained import TrainedNetwork
from rlle.finetuning.recipes import EXPERIMENTS
from rlle.finetuning.training.schedule import Schedule, steps_for
from rlle.models.building import linear_layer
from rlle.models.ensemble import Classifier, Normalise
from rlle.runtime.device import choose_compute
from rlle.runtime.memory import keep_freed_memory
from rlle.settings import RuntimeSettings

COMPUTE = choose_compute(RuntimeSettings())
CLOTHING_SIDE, CLOTHING_EPOCHS = 128, 5
EXPOSURE_LR = 3e-4
PEER_IMAGES = 5000
MEASURED = ("test", "near", "far")


@dataclass(frozen=True)
class Task:
    attached: Path
    files: dict[str, list[Path]]
    """train, val, repulsion, and the sets that are measured. A file's folder is its class."""

    def table(self, name: str) -> Path:
        path = self.attached.with_suffix(f".{name}.csv")
        path.write_text(
            "path,label\n" + "".join(f"{file.absolute()},{file.parent.name}\n" for file in self.files[name])
        )
        return path


def shuffled(*folders: Path) -> list[Path]:
    files = sorted(file for folder in folders for file in folder.rglob("*.*") if file.suffix != ".txt")
    return random.Random(0).sample(files, len(files))


def far_files(arguments: argparse.Namespace) -> list[Path]:
    names = ("aerial/train", "grocery/train") if arguments.develop else ("objects", "scenes")
    return shuffled(*(arguments.data / name for name in names))[:600]


def cifar(name: str, own: Path, other: Path, arguments: argparse.Namespace) -> Task:
    recipe = yaml.safe_load((EXPERIMENTS / "cifar.yaml").read_text())
    published = TrainedNetwork(**recipe["presets"]["cpu"]["tasks"][name]["trained"])
    classifier = published.classifier(arguments.data, [each.name for each in (own / "test").iterdir()])
    classifier.heads = heads_around(*classifier.heads.mean_layer(), 10, torch.Generator().manual_seed(0))
    save_checkpoint(Checkpoint.uncalibrated(classifier, keeps_layer=True), attached := arguments.work / name)
    test = shuffled(own / "test")
    files = {
        "train": shuffled(own / "train")[:12_500],
        "val": test[:1000],
        "test": test[1000:4000] if arguments.develop else test[5000:],
        "near": shuffled(other / "train")[:3000] if arguments.develop else shuffled(other / "test")[:5000],
        "far": far_files(arguments),
        "repulsion": shuffled(arguments.tiny_imagenet)[:10_000],
    }
    return Task(attached, files)


def clothing(arguments: argparse.Namespace) -> Task:
    root = arguments.data / "clothing"
    classes = sorted(each.name for each in (root / "train").iterdir())
    known, test, near = shuffled(root / "train"), shuffled(root / "test"), shuffled(root / "unseen")
    if arguments.develop:
        classes = classes[:-2]
        near = [file for file in known if file.parent.name not in classes]
        known = [file for file in known if file.parent.name in classes]
        test, known = known[:170], known[170:]
    files = {"train": known[130:], "val": known[:130], "test": test, "near": near, "far": far_files(arguments)}
    task = Task(arguments.work / "clothing", files | {"repulsion": shuffled(arguments.data / "photos")})
    if task.attached.exists():
        return task

    torch.manual_seed(0)
    network = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=len(classes))
    (names := arguments.work / "classes.txt").write_text("\n".join(classes))

    def attach() -> Classifier:
        torch.save(network.state_dict(), weights := arguments.work / "clothing.pt")
        rlle.attach("timm:resnet18", weights=weights, classes=names, image_size=CLOTHING_SIDE, output=task.attached)
        return rlle.load(task.attached)

    classifier = attach()
    steps = steps_for(CLOTHING_EPOCHS, len(files["train"]), 32)
    schedule = Schedule(len(files["train"]), [], 32, steps, 0)
    train(network.train(), classifier, task, schedule, 1e-3, "crop-flip")
    attach()
    return task


def pixels_of(files: list[Path], classifier: Classifier) -> Tensor:
    batches = Loader(classifier.preprocessing, 2).batches([FileItem(str(file), None) for file in files], 256)
    return torch.from_numpy(np.concatenate([batch.pixels for batch in batches]))


def labels_of(files: list[Path], classifier: Classifier) -> Tensor:
    return torch.tensor([classifier.classes.index(file.parent.name) for file in files])


def train(network: nn.Module, like: Classifier, task: Task, schedule: Schedule, rate: float, augmentation: str) -> None:
    """A plain loop. If the schedule has repulsion images, its loss is pytorch-ood's outlier exposure."""
    outliers = task.files["repulsion"] if schedule.repulsion_images else []
    pixels = pixels_of(task.files["train"] + outliers, like).to(COMPUTE.device)
    labels = torch.cat([labels_of(task.files["train"], like), torch.full((len(outliers),), -1)]).to(COMPUTE.device)
    network.to(COMPUTE.device, memory_format=torch.channels_last)
    normalise = Normalise(like.preprocessing).to(COMPUTE.device)
    optimizer = torch.optim.AdamW(network.parameters(), fused=True)
    loss = OutlierExposureLoss() if outliers else nn.CrossEntropyLoss()
    torch.manual_seed(schedule.seed)
    for step, rows in enumerate(schedule.batches()):
        optimizer.param_groups[0]["lr"] = rate * schedule.rate(step, warm_up=0.1)
        images = augment(normalise(pixels[rows]), augmentation)
        with COMPUTE.autocast():
            logits = network(images)
        loss(logits.float(), labels[rows]).backward()
        optimizer.step()
        optimizer.zero_grad()
    network.eval()


@torch.no_grad()
def outputs(network: nn.Module, files: list[Path], like: Classifier) -> Tensor:
    """In plain float32."""
    network = nn.Sequential(Normalise(like.preprocessing), network, nn.Flatten()).to(COMPUTE.device)
    with COMPUTE.kernels():
        return torch.cat([network(batch.to(COMPUTE.device)).cpu() for batch in pixels_of(files, like).split(64)])


def aurocs(scores: dict[str, Tensor | list[float]]) -> dict[str, float]:
    def against(name: str) -> float:
        truth = [0] * len(scores["test"]) + [1] * len(scores[name])
        return 100 * roc_auc_score(truth, np.concatenate([scores["test"], scores[name]]))

    return {"Near": against("near"), "Far": against("far")}


def measure(task: Task, arguments: argparse.Namespace) -> Iterator[tuple[str, dict[str, float]]]:
    """Yield a row's title and its figures, once for each seed that it has."""
    classifier = rlle.load(task.attached)
    layer = linear_layer(*classifier.heads.mean_layer())
    features = {name: outputs(classifier.backbone, task.files[name], classifier) for name in MEASURED}
    own_labels = layer(torch.cat(list(features.values()))).argmax(1)

    def changed(labels: Tensor) -> dict[str, float]:
        return {"Labels changed": 100 * (labels != own_labels).double().mean().item()}

    sample = task.files["train"][:PEER_IMAGES]
    fitted = outputs(classifier.backbone, sample, classifier), labels_of(sample, classifier)
    for name, score in pytorch_ood_scores(layer, *fitted).items():
        yield f"pytorch-ood, {name}", aurocs({key: score(each).detach() for key, each in features.items()})

    for seed in arguments.seeds:
        model = task.attached.with_suffix(f".{seed}")
        common = {"model": task.attached, "data": task.table("train"), "val": task.table("val"), "seed": seed}
        runs = {"real": {"repulsion": task.table("repulsion")}, "default": {}, "heads": {"method": "lle"}}
        for run in (run for run in runs if run in arguments.runs):
            started = time.monotonic()
            options = runs[run] | yaml.safe_load(arguments.options)
            report = rlle.finetune(**common, **options, output=(output := Path(f"{model}.{run}")))
            seconds, settings = time.monotonic() - started, report["model"]["training"]["settings"]
            scorer = rlle.Scorer(output)
            rows = {name: scorer.score(task.files[name]) for name in MEASURED}
            labels = torch.tensor([classifier.classes.index(row.label) for each in rows.values() for row in each])
            alarms = 100 * fmean(row.verdict == "unknown" for row in rows["test"])
            others = changed(labels) | {"False alarms": alarms, "Seconds": seconds}
            title = f"rlle, {settings['mode']}" + ("" if run == "heads" else f", {run} repulsion")
            for score in ("novelty", "epistemic"):
                figures = aurocs({name: [getattr(row, score) for row in each] for name, each in rows.items()})
                yield f"{title}, {score}", figures | (others if score == "novelty" else {})
        if "exposure" in arguments.runs:
            network = copy.deepcopy(nn.Sequential(classifier.backbone, nn.Flatten(), layer)).eval()
            settings = rlle.info(f"{model}.real")["training"]["settings"]
            steps = steps_for(settings["epochs"], len(task.files["train"]), 32)
            schedule = Schedule(len(task.files["train"]), [len(task.files["repulsion"])], 32, steps, seed)
            seconds = timed(lambda: train(network, classifier, task, schedule, EXPOSURE_LR, settings["augment"]))  # noqa: B023
            logits = {name: outputs(network, task.files[name], classifier) for name in MEASURED}
            entropies = {name: torch.special.entr(each.double().softmax(1)).sum(1) for name, each in logits.items()}
            others = changed(torch.cat(list(logits.values())).argmax(1)) | {"Seconds": seconds}
            yield "pytorch-ood, outlier exposure, entropy", aurocs(entropies) | others


def cost_of_branch(task: Task, seed: int) -> float:
    """Return how many times as long `score` takes with the branch, over five turns."""
    models = (f"{task.attached}.{seed}.real", task.attached)
    table = task.table("test")
    rounds = [[timed(lambda: list(rlle.score(table, model=model))) for model in models] for _ in range(5)]  # noqa: B023
    return median(branched / plain for branched, plain in rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    for name in ("--cifar10", "--cifar100", "--tiny-imagenet"):
        parser.add_argument(name, type=Path, required=True)
    parser.add_argument("--only", nargs="+", default=["CIFAR-10", "CIFAR-100", "clothing"])
    parser.add_argument("--runs", nargs="+", default=["real", "default", "heads", "exposure", "cost"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--options", default="{}", help="further settings of finetune, as YAML")
    parser.add_argument("--develop", action="store_true")
    parser.add_argument("--work", type=Path, help="a folder to keep the models in")
    arguments = parser.parse_args()
    keep_freed_memory()
    logging.getLogger("rlle").setLevel(logging.ERROR)
    tasks = {
        "CIFAR-10": lambda: cifar("CIFAR-10", arguments.cifar10, arguments.cifar100, arguments),
        "CIFAR-100": lambda: cifar("CIFAR-100", arguments.cifar100, arguments.cifar10, arguments),
        "clothing": lambda: clothing(arguments),
    }
    columns = ["Near", "Far", "Labels changed", "False alarms", "Seconds"]
    with TemporaryDirectory() as folder:
        arguments.work = arguments.work or Path(folder)
        arguments.work.mkdir(exist_ok=True)
        os.environ["RLLE_CACHE"] = str(arguments.work / "cache")
        for name in arguments.only:
            task, rows = tasks[name](), defaultdict(list)
            for title, figures in measure(task, arguments):
                rows[title].append(figures)
            print(f"\n| {name} | Seeds | {' | '.join(columns)} |\n{'|---' * (len(columns) + 2)}|")
            for title, seeds in rows.items():
                cells = [f"{fmean(each[key] for each in seeds):.2f}" if key in seeds[0] else "" for key in columns]
                print(f"| {title} | {len(seeds)} | {' | '.join(cells)} |", flush=True)
            if "cost" in arguments.runs:
                print(f"\nWith the branch, `score` takes {cost_of_branch(task, arguments.seeds[0]):.2f} times as long.")


if __name__ == "__main__":
    main()
