"""What the benchmarks of quality share: their flags, their label tables, and a printed table of means over seeds."""

import argparse
import csv
import logging
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from rlle.settings import DEFAULT_BACKBONE

TASKS = ("clothing", "grocery", "steel", "aerial")

Figures = Iterator[tuple[str, str, float]]
"""A table's row, its column, and one value. Several values of one seed are averaged."""


class Bench:
    def __init__(self, arguments: argparse.Namespace, work: Path) -> None:
        self.data: Path = arguments.data.resolve()
        self.options = {"backbone": arguments.backbone, "precision": arguments.precision, "mode": "heads"}
        self.work = work

    def files(self, *patterns: str) -> list[Path]:
        return sorted(file for pattern in patterns for file in self.data.glob(pattern) if file.is_file())

    def table(self, labels: Mapping[Path, str] | Iterable[Path], name: str = "labels.csv") -> Path:
        """Write a label table. Files without a given label get their folder's."""
        rows = labels.items() if isinstance(labels, Mapping) else ((file, file.parent.name) for file in labels)
        with (self.work / name).open("w", newline="") as file:
            csv.writer(file).writerows([("path", "label"), *rows])
        return self.work / name


def shuffled(values: Iterable, seed: int) -> list:
    values = list(values)
    return [values[at] for at in np.random.default_rng(seed).permutation(len(values))]


def run(description: str, parts: Mapping[str, Callable[[Bench, int], Figures]]) -> None:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--backbone", default=DEFAULT_BACKBONE)
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    logging.getLogger("rlle").setLevel(logging.ERROR)
    with TemporaryDirectory() as work:
        bench = Bench(arguments, Path(work))
        for name in arguments.only:
            _print_table(name, [_averaged(name, parts[name](bench, seed)) for seed in range(arguments.seeds)])


def _averaged(name: str, figures: Figures) -> dict[tuple[str, str], float]:
    values = defaultdict(list)
    for row, column, value in figures:
        values[row, column].append(value)
        print(f"{name}, {row}, {column}: {value:.2f}", file=sys.stderr, flush=True)
    return {cell: float(np.mean(each)) for cell, each in values.items()}


def _print_table(name: str, seeds: list[dict[tuple[str, str], float]]) -> None:
    """Each cell is the mean over the seeds, with their range in brackets."""
    cells = [cell for seed in seeds for cell in seed]
    columns = list(dict.fromkeys(column for _, column in cells))
    print(f"\n| {name} | {' | '.join(columns)} |\n{'|---' * (len(columns) + 1)}|")
    for row in dict.fromkeys(row for row, _ in cells):
        texts = (_text([seed[row, column] for seed in seeds if (row, column) in seed]) for column in columns)
        print(f"| {row} | {' | '.join(texts)} |", flush=True)


def _text(values: list[float]) -> str:
    if not values:
        return ""
    return f"{np.mean(values):.1f}" + (f" ({min(values):.1f} to {max(values):.1f})" if len(values) > 1 else "")
