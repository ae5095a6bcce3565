from typing import Annotated

import typer

import rlle
from rlle.cli import options
from rlle.cli.options import NETWORK, RUNNING, option, setting, switch
from rlle.cli.results import arguments_of, finish_with_report
from rlle.config import (
    BACKBONE_EPOCHS,
    HEAD_BATCH_SIZE,
    JOINT_BATCH_SIZE,
    LARGEST_HEAD_BATCH,
    REPULSION_IMAGES,
    SCRATCH_BATCH_SIZE,
    SCRATCH_LR,
    Augmentation,
    Compilation,
    Method,
    Mode,
    Novelty,
    Optimizer,
    RepulsionSpace,
)
from rlle.reports.summaries import finetune_summary

_IMAGES, _TRAINING, _SCRATCH = "Images", "Training", "From scratch"


def finetune(
    context: typer.Context,
    backbone: Annotated[str | None, setting("backbone", options.BACKBONE_HELP, "NAME", NETWORK)] = None,
    model: Annotated[str | None, setting("model", "Or continue this checkpoint.", "FILE", NETWORK)] = None,
    weights: options.Weights = None,
    classes: options.Classes = None,
    image_size: options.ImageSize = None,
    mean: options.Mean = None,
    std: options.Std = None,
    bit_depth: options.BitDepth = None,
    resolution: options.Resolution = None,
    data: Annotated[
        str | None, setting("data", "Labelled images: a folder with one subfolder per class.", "SRC", _IMAGES, "digits")
    ] = None,
    val: Annotated[
        str | None, setting("val", "Other images of these classes, for calibration.", "SRC", _IMAGES)
    ] = None,
    holdout: Annotated[
        float | None, setting("holdout", "Without --val, the share of --data kept for it.", "SHARE", _IMAGES)
    ] = None,
    unlabelled: Annotated[
        bool, switch("--unlabelled", "Ignore labels, and keep the model's own predictions.", panel=_IMAGES)
    ] = False,
    repulsion: Annotated[
        list[str] | None,
        setting(
            "repulsion",
            "Unlabelled images of other things, or textures, dtd, generated, patches[:N], noise or train. Repeatable.",
            *("SRC", _IMAGES, "generated and patches"),
        ),
    ] = None,
    repulsion_images: Annotated[
        int | None,
        setting(
            "repulsion_images",
            "The most to take from each source.",
            *("N", _IMAGES, "{joint}; {heads} in heads mode".format(**REPULSION_IMAGES)),
        ),
    ] = None,
    method: Annotated[
        Method | None,
        setting(
            "method",
            "Repel the heads' outputs, their weights or nothing. map is one head; sub-ensemble trains each alone.",
            panel=_TRAINING,
        ),
    ] = None,
    mode: Annotated[
        Mode | None,
        setting(
            "mode",
            "heads freezes the backbone, joint tunes it too, scratch starts at random. auto is joint on a GPU.",
            panel=_TRAINING,
        ),
    ] = None,
    heads: options.Heads = None,
    members: Annotated[
        int | None, setting("members", "Train a deep ensemble of this many networks.", "N", _TRAINING)
    ] = None,
    new_heads: Annotated[
        bool, switch("--new-heads", "Start the heads afresh, even for known classes.", _TRAINING)
    ] = False,
    epochs: Annotated[
        int | None,
        setting(
            "epochs",
            "Passes over the data. In heads mode it replaces the next two.",
            *("N", _TRAINING, "{joint} in joint mode, {scratch} from scratch".format(**BACKBONE_EPOCHS)),
        ),
    ] = None,
    head_epochs: Annotated[
        int | None, setting("head_epochs", "The fewest passes for the heads alone.", "N", _TRAINING)
    ] = None,
    head_steps: Annotated[
        int | None, setting("head_steps", "The fewest steps for the heads alone.", "N", _TRAINING)
    ] = None,
    head_batch_size: Annotated[
        int | None,
        setting(
            "head_batch_size",
            "Training images in each of those steps.",
            *("N", _TRAINING, f"{HEAD_BATCH_SIZE}; up to {LARGEST_HEAD_BATCH} with much data"),
        ),
    ] = None,
    head_lr: Annotated[float | None, setting("head_lr", "The heads' learning rate.", "RATE", _TRAINING)] = None,
    backbone_lr: Annotated[
        float | None,
        setting(
            "backbone_lr",
            "The backbone's.",
            "RATE",
            _TRAINING,
            "1e-05; from scratch {sgd} with sgd, {adam} with adam".format(**SCRATCH_LR),
        ),
    ] = None,
    weight_decay: Annotated[float | None, setting("weight_decay", "AdamW's weight decay.", "X", _TRAINING)] = None,
    repulsion_weight: Annotated[
        float | None, setting("repulsion_weight", "How hard the heads repel.", "G", _TRAINING, "1 / training images")
    ] = None,
    repulsion_space: Annotated[
        RepulsionSpace | None, setting("repulsion_space", "Which outputs fs-rlle repels.", panel=_TRAINING)
    ] = None,
    augment: Annotated[
        Augmentation | None, setting("augment", "How the images vary while a backbone trains.", panel=_TRAINING)
    ] = None,
    novelty: Annotated[
        Novelty | None, setting("novelty", "The score that decides what is unknown.", panel=_TRAINING, default="fused")
    ] = None,
    optimizer: Annotated[
        Optimizer | None, setting("optimizer", "For the backbone and its one head.", panel=_SCRATCH)
    ] = None,
    lr_drops: Annotated[
        str | None,
        setting(
            "lr_drops",
            "The epochs after which its rate falls to a tenth, or none.",
            "N,...",
            _SCRATCH,
            "at 50% and 80%",
        ),
    ] = None,
    scratch_decay: Annotated[float | None, setting("scratch_decay", "Its L2 weight decay.", "X", _SCRATCH)] = None,
    seed: options.Seed = None,
    recipe: Annotated[
        str | None,
        option(
            "--recipe", help="These settings as YAML, or laptop, gpu or own-classifier. Flags beat it.", metavar="FILE"
        ),
    ] = None,
    resume: Annotated[bool, switch("--resume", "Go on with an interrupted run of the same command.")] = False,
    output: options.CheckpointOutput = None,
    report: options.Report = None,
    device: options.Device = None,
    precision: options.PrecisionChoice = None,
    batch_size: Annotated[
        int | None,
        setting(
            "batch_size",
            "Images per backbone pass. A joint step adds half as many repulsion images.",
            *("N", RUNNING, f"as in score; {JOINT_BATCH_SIZE} for joint steps, {SCRATCH_BATCH_SIZE} from scratch"),
        ),
    ] = None,
    compile: Annotated[
        Compilation | None, setting("compile", "Use torch.compile. auto does for long runs on CUDA.", panel=RUNNING)
    ] = None,
    workers: options.Workers = None,
    skip_unreadable: options.SkipUnreadable = False,
) -> None:
    """Train and calibrate a model that can say "unknown".

    The heads learn to agree on --data, and to disagree on the --repulsion images.
    """
    result = rlle.finetune(**arguments_of(context))
    finish_with_report(result, finetune_summary(result), saved=bool(report), skip_unreadable=skip_unreadable)
