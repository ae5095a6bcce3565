"""Compare settings for the heads without touching a test image.

    python benchmarks/defaults.py DATA

DATA holds clothing/train, grocery/train, textures and photos. Of each task's training folder, every fourth class
is held back as near OOD, and every fourth image of the rest stands in for a test set. The other task is far OOD.
"""

import argparse
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory
from typing import Any

import rlle

TASKS = ("clothing", "grocery")


def link_development_split(train: Path, target: Path) -> None:
    for position, folder in enumerate(sorted(train.iterdir())):
        for number, image in enumerate(sorted(folder.iterdir())):
            part = "near" if position % 4 == 1 else "test" if number % 4 == 0 else "train"
            (target / part / folder.name).mkdir(parents=True, exist_ok=True)
            (target / part / folder.name / image.name).symlink_to(image.resolve())


def candidates(data: Path) -> dict[str, dict[str, Any]]:
    return {
        "defaults: `generated` and `patches:4`": {},
        "`generated`": {"repulsion": "generated"},
        "`patches:4`": {"repulsion": "patches:4"},
        "`patches:8`": {"repulsion": "patches:8"},
        "`noise`": {"repulsion": "noise"},
        "`train`": {"repulsion": "train"},
        "real textures and photos": {"repulsion": [data / "textures", data / "photos"]},
        "`--repulsion-space logits`": {"repulsion_space": "logits"},
        "`--head-steps 1000`": {"head_steps": 1000},
        "`--method rlle`": {"method": "rlle"},
        "`--method lle`": {"method": "lle"},
        "`--method map`": {"method": "map"},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--backbone", default="resnet18.a1_in1k")
    arguments = parser.parse_args()
    with TemporaryDirectory() as folder:
        work = Path(folder)
        for task in TASKS:
            link_development_split(arguments.data / task / "train", work / task)
        print("| Setting | Accuracy | NLL | `epistemic`, near | far | `novelty`, near | far |\n" + "|---" * 7 + "|")
        for title, options in candidates(arguments.data).items():
            reports = []
            for task, other in (TASKS, TASKS[::-1]):
                model, ood = work / "model.safetensors", {"near": work / task / "near", "far": work / other / "test"}
                rlle.finetune(backbone=arguments.backbone, data=work / task, mode="heads", output=model, **options)
                reports.append(rlle.evaluate(work / task, model=model, ood=ood))
            figures = [mean(report["in_distribution"][key] for report in reports) for key in ("accuracy", "nll")]
            for score in ("epistemic", "novelty"):
                figures += [mean(report["ood"][name]["scores"][score]["auroc"] for report in reports) for name in ood]
            print(f"| {title} | {' | '.join(f'{figure:.3f}' for figure in figures)} |", flush=True)


if __name__ == "__main__":
    main()
