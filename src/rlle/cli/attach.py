from typing import Annotated

import typer

import rlle
from rlle.cli import options
from rlle.cli.terminal import say, show
from rlle.reports.summaries import model_summary


def attach(
    context: typer.Context,
    backbone: Annotated[str, options.setting("backbone", options.BACKBONE_HELP, "NAME", options.NETWORK)],
    weights: options.Weights = None,
    classes: options.Classes = None,
    image_size: options.ImageSize = None,
    mean: options.Mean = None,
    std: options.Std = None,
    bit_depth: options.BitDepth = None,
    heads: options.Heads = None,
    seed: options.Seed = None,
    output: options.CheckpointOutput = None,
) -> None:
    """Put heads on a classifier, keeping its predictions.

    The model scores at once. For verdicts, its heads need `rlle finetune` next.
    """
    model = rlle.attach(**context.params)
    show(model_summary(model))
    say("note", f"For verdicts, train the heads: rlle finetune --model {model['path']} --data FOLDER")
