"""Run the main job through the installed command, and average it over seeds.

    python benchmarks/main_job.py DATA [--runs heads lle joint] [--seeds 3]

DATA holds clothing/{train,test,unseen}, textures, photos, objects and scenes.
"""

import argparse
import json
import subprocess
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory

RUNS = {"heads": ["--mode", "heads"], "lle": ["--mode", "heads", "--method", "lle"], "joint": ["--mode", "joint"]}
OOD = {"near": "clothing/unseen", "objects": "objects", "scenes": "scenes"}


def run(data: Path, flags: list[str], seed: int) -> list[float]:
    with TemporaryDirectory() as work:

        def rlle(*words: str | Path) -> str:
            return subprocess.run(["rlle", *words], cwd=work, check=True, stdout=subprocess.PIPE, text=True).stdout

        repulsion = ["--repulsion", data / "textures", "--repulsion", data / "photos"]
        source = ["--backbone", "resnet18.a1_in1k", "--data", data / "clothing/train"]
        rlle("finetune", *source, *repulsion, "--seed", str(seed), *flags)
        ood = [f"--ood={name}={data / folder}" for name, folder in OOD.items()]
        report = json.loads(rlle("evaluate", "--data", data / "clothing/test", *ood))
    return [
        *(report["in_distribution"][key] for key in ("accuracy", "false_alarm_rate", "coverage")),
        *(report["ood"][name]["scores"]["epistemic"]["auroc"] for name in OOD),
        *(report["ood"][name]["scores"]["novelty"]["auroc"] for name in OOD),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    aurocs = [f"`{score}`, {name}" for score in ("epistemic", "novelty") for name in OOD]
    print(f"| Run | Accuracy | False alarms | Coverage | {' | '.join(aurocs)} |\n{'|---' * (4 + len(aurocs))}|")
    for name in arguments.runs:
        results = [run(arguments.data.resolve(), RUNS[name], seed) for seed in range(arguments.seeds)]
        cells = [f"{mean(each):.4f} ({min(each):.4f} to {max(each):.4f})" for each in zip(*results, strict=True)]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
