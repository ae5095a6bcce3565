"""Measure how far an image's row depends on the precision and on its batch.

python benchmarks/stability.py FOLDER [--model FILE]
"""

import argparse
from pathlib import Path

import rlle


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", type=Path)
    arguments = parser.parse_args()
    reference = list(rlle.score(arguments.folder, model=arguments.model, precision="fp32", batch_size=32))
    print("| Against float32 in batches of 32 | Same verdict | Same label | Largest change in novelty |")
    print("|---|---|---|---|")
    for title, rows in (
        (
            "float32, each image alone",
            rlle.score(arguments.folder, model=arguments.model, precision="fp32", batch_size=1),
        ),
        ("bfloat16", rlle.score(arguments.folder, model=arguments.model, precision="bf16")),
    ):
        pairs = list(zip(reference, rows, strict=True))
        verdicts = sum(a.verdict == b.verdict for a, b in pairs) / len(pairs)
        labels = sum(a.label == b.label for a, b in pairs) / len(pairs)
        change = max(abs(b.novelty - a.novelty) for a, b in pairs)
        print(f"| {title} | {verdicts:.1%} | {labels:.1%} | {change:.2g} |", flush=True)


if __name__ == "__main__":
    main()
