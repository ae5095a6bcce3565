import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer
from rich.text import Text

from rlle.cli import options
from rlle.cli.terminal import show
from rlle.config import RuntimeOptions, RuntimeSettings
from rlle.reports.formats import Layout, table_writer, wants_colour
from rlle.reports.summaries import evaluation_summary, finetune_summary
from rlle.runtime.ranks import require_alone


def demo(
    output: Annotated[
        Path, typer.Option("-o", "--output", metavar="FOLDER", help="Where to write the images and the model.")
    ] = Path("rlle-demo"),
    device: options.Device = None,
    precision: options.PrecisionChoice = None,
    batch_size: options.BatchSize = None,
    workers: options.Workers = None,
) -> None:
    """Run the main job on built-in digits.

    A pretrained ResNet-18 learns the digits 0 to 6, and then meets 7, 8 and 9.
    """
    runtime = RuntimeOptions(device=device, precision=precision, batch_size=batch_size, workers=workers)
    RuntimeSettings.checked(runtime)
    require_alone("demo")
    from rlle.experiments.demo import BACKBONE, IMAGE_SIZE, KNOWN_DIGITS, Demo

    run = Demo(output)
    run.write_images()
    folder, model = shlex.quote(str(output)), shlex.quote(str(run.model))

    command = f"finetune --backbone {BACKBONE} --image-size {IMAGE_SIZE} --data {folder}/train -o {model}"
    _step("1. Learn the digits 0 to 6", command)
    show(finetune_summary(run.finetune(**runtime)), result=True)

    command = f"evaluate --model {model} --data {folder}/test --ood {folder}/unseen -o {folder}/report.json"
    _step("2. Measure it on new images of them, and on 7, 8 and 9", command)
    show(evaluation_summary(run.evaluate(**runtime)), result=True)

    _step("3. Score one image of each digit", f"score --model {model} {folder}/inbox")
    rows = run.score(**runtime)
    write = table_writer(sys.stdout, Layout(list(KNOWN_DIGITS), colour=wants_colour(sys.stdout)))
    for row in rows:
        write(row)
    _step("Next, your own images, with one subfolder per class", "finetune --backbone resnet18 --data FOLDER")


def _step(title: str, command: str) -> None:
    show(Text(f"\n{title}", "bold"), result=True)
    print(f"$ rlle {command}", flush=True)
