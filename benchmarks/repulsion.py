"""What repulsion does in joint mode on a large task, under the paper's loss and under rlle's.

    python benchmarks/repulsion.py DATA [--seeds 1]

DATA holds food27/{train,test,unseen}.parquet, textures, objects and scenes. A ResNet-18 trains for one epoch at 64
pixels. Far is the mean of objects and scenes, brought down to that size.
"""

import argparse
import logging
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import rlle


def measure(data: Path, model: Path, **options: object) -> list[float]:
    network = {"backbone": "resnet18.a1_in1k", "image_size": 64, "resolution": 64}
    training = {"mode": "joint", "epochs": 1, "backbone_lr": 1e-4}
    rlle.finetune(data=data / "food27/train.parquet", output=model, **network | training | options)
    ood = {"objects": data / "objects", "scenes": data / "scenes", "near": data / "food27/unseen.parquet"}
    report = rlle.evaluate(data / "food27/test.parquet", model=model, ood=ood)
    figures = [report["in_distribution"]["accuracy"]]
    for score in ("epistemic", "novelty"):
        objects, scenes, near = (each["scores"][score]["auroc"] for each in report["ood"].values())
        figures += [(objects + scenes) / 2, near]
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seeds", type=int, default=1)
    arguments = parser.parse_args()
    logging.getLogger("rlle").setLevel(logging.ERROR)
    textures = arguments.data / "textures"
    rows = {
        "`lle`": {"method": "lle"},
        "textures": {"repulsion": textures},
        "textures, with the paper's loss": {"repulsion": textures, "exposure_weight": 0},
    }
    print("| Repulsion | Accuracy | `epistemic`, far | near | `novelty`, far | near | Far error removed |")
    print("|---" * 7 + "|")
    with TemporaryDirectory() as work:
        errors = []
        for title, options in rows.items():
            runs = [measure(arguments.data, Path(work, "m"), seed=seed, **options) for seed in range(arguments.seeds)]
            errors.append(1 - (figures := np.mean(runs, 0))[1])
            cells = " | ".join(f"{100 * each:.2f}" for each in figures)
            print(f"| {title} | {cells} | {1 - errors[-1] / errors[0]:.0%} |", flush=True)


if __name__ == "__main__":
    main()
