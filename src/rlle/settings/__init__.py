"""Every setting, declared once: its type and limits, its default, its help, and when it applies.

The flags, the recipe keys and the checks follow from these classes. So do the typed keyword arguments in keywords.py,
which `make generated` writes.
"""

import os
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from rlle.settings import fields
from rlle.settings.fields import Count, PathLike, Settings, Text, Trait, setting

Method = Literal["fs-rlle", "rlle", "lle", "map", "sub-ensemble"]
Mode = Literal["heads", "branch", "joint", "scratch"]
Runtime = Literal["torch", "openvino"]
Novelty = Literal["fused", "guided", "trained", "local", "epistemic", "total"]
RepulsionSpace = Literal["probabilities", "logits"]
Framing = Literal["crop", "squash", "pad"]
Interpolation = Literal["nearest", "bilinear", "bicubic", "lanczos"]
Augmentation = Literal["crop", "crop-flip", "shift", "shift-flip", "none"]

DEFAULT_MODEL = "rlle.safetensors"
DEFAULT_CHECKPOINT = f"$RLLE_MODEL, else {DEFAULT_MODEL}"
DEFAULT_BACKBONE = "dinov2-small"
DEFAULT_HEADS = 10
DEFAULT_METHOD: Method = "fs-rlle"
DEFAULT_HEAD_LR = 1e-3
DEFAULT_FALSE_ALARM, DEFAULT_COVERAGE = 0.05, 0.95

# Defaults that depend on the mode, or on another setting.
CORRUPTION_IMAGES = 100
HEAD_BATCH_SIZES = (32, 256)
QUICK_HEAD_STEPS, LONG_HEAD_STEPS = 750, 3000
USUAL_HOLDOUT = 0.15
BACKBONE_EPOCHS = {"joint": 3, "scratch": 50}
STEP_BATCH_SIZE = {"branch": 32, "joint": 32, "scratch": 128}
BACKBONE_LR = {"joint": 1e-5, "sgd": 0.1, "adam": 1e-3}
LEAST_REPULSION_WEIGHT, EXPOSED_REPULSION_WEIGHT = 0.005, 0.05
# Heads mode usually runs on a CPU.
REPULSION_IMAGES = {"heads": 1000, "branch": 10_000, "joint": 10_000, "scratch": 10_000}

# The sections of a command's help, in order.
PANELS = ("Backbone", "Images", "Training", "From scratch", "More measurements", "Running")
BACKBONE, IMAGES, TRAINING, SCRATCH, MEASUREMENTS, RUNNING = PANELS

_INPUT = Trait.MAY_CHANGE | Trait.SET_BY_RUN
_OUTPUT = _INPUT | Trait.UNRECORDED

# What several declarations have in common.
_NOVELTY = "The score that decides which images are unknown. local also sees one strange patch."
_HEADS = "How many heads the ensemble has."
_NETWORKS = "Such as resnet18, vit_b_16, resnet50.a1_in1k, torchvision:convnext_tiny or hf:microsoft/resnet-50."
_report = partial(setting, None, "Save the JSON report to this file instead of printing it.", "FILE", traits=_OUTPUT)
_checkpoint = partial(setting, None, "Where to save the checkpoint.", "FILE", traits=_OUTPUT, shown=DEFAULT_CHECKPOINT)
_bit_depth = partial(setting, None, "How many bits of a 16-bit image hold data.", "N", BACKBONE, shown="as in training")
_resolution = partial(setting, None, "First shrink larger images to this short side.", "N", BACKBONE, shown="as stored")
_network_file = partial(setting, None, metavar="FILE", panel=BACKBONE, traits=Trait.NEW_NETWORK | Trait.MAY_CHANGE)
_preprocessing = partial(setting, None, panel=BACKBONE, traits=Trait.NEW_NETWORK, shown="as the backbone was trained")
_unknown = partial(setting, (), "Examples of what must be unknown. They need no labels. Repeatable.", "SRC")
_groups = partial(
    setting,
    None,
    "A column of the table, or a pattern in the paths, that names each image's patient, part or video.",
    "COLUMN_OR_REGEX",
)
_moved_train = partial(setting, (), "Where the model's images are now. Repeatable.", "SRC", shown="where they were")
_not_frozen = partial(setting, traits=Trait.TRAINS_BACKBONE, modes=("branch", "joint", "scratch"))
_from_scratch = partial(setting, panel=SCRATCH, traits=Trait.TRAINS_BACKBONE, modes=("scratch",))


def model_path(path: PathLike | None) -> Path:
    """Return the checkpoint to use: the one named, else `$RLLE_MODEL`, else the default file."""
    return Path(path or os.environ.get("RLLE_MODEL") or DEFAULT_MODEL).expanduser()


class RuntimeSettings(Settings):
    """Where and how a backbone runs."""

    device: str = setting("auto", "Where to run: auto, cpu, cuda, cuda:N or mps.", "NAME", RUNNING, Trait.MAY_CHANGE)
    precision: Literal["auto", "fp32", "bf16", "fp16", "int8"] = setting(
        "auto",
        "The backbone's number format. auto follows a model's calibration. A new model gets bf16 where the hardware "
        "has it and rounding does no harm. int8 needs the openvino extra.",
        panel=RUNNING,
    )
    batch_size: Count | None = setting(
        None,
        "How many images pass through the backbone at once.",
        "N",
        RUNNING,
        Trait.TRAINS_BACKBONE,
        "8 on a CPU, 128 on CUDA, more if tiny; {joint} in joint steps, {scratch} from scratch".format(
            **STEP_BATCH_SIZE
        ),
    )
    workers: fields.Workers | None = setting(
        None, "How many threads decode images.", "N", RUNNING, Trait.MAY_CHANGE | Trait.UNRECORDED, "2 to 16"
    )


class ModelSettings(Settings):
    """Which checkpoint to use, and what to overrule in it."""

    model: Text | None = setting(None, "The checkpoint to use.", "FILE", shown=DEFAULT_CHECKPOINT)
    novelty: Novelty | None = setting(None, _NOVELTY, shown="as stored")
    bit_depth: fields.BitDepth | None = _bit_depth()
    resolution: Count | None = _resolution()


class _FalseAlarm(Settings):
    false_alarm: fields.Share = setting(
        DEFAULT_FALSE_ALARM, "The share of in-distribution images that may be called unknown.", "RATE"
    )


class _Coverage(_FalseAlarm):
    coverage: fields.Share = setting(
        DEFAULT_COVERAGE, "The share of label sets that must hold the true class.", "SHARE"
    )


class Targets(_Coverage):
    """The rates that verdicts must keep."""

    per_class: bool = setting(False, "Keep the coverage for each class, not only on average.")
    max_error: fields.Share | None = setting(
        None, "The share of ok images that may be wrong. Less confident images become ambiguous.", "SHARE"
    )
    error_confidence: fields.Share = setting(0.9, "The probability with which --max-error holds.", "SHARE")


class _RowSettings(Targets, ModelSettings, RuntimeSettings):
    top_k: Count | None = setting(None, "Add the K most probable classes to each row.", "K")


class ScorerSettings(_RowSettings):
    runtime: Runtime = setting("torch", "The library that runs the backbone. openvino is an extra.", panel=RUNNING)


class ScoreSettings(ScorerSettings):
    shard: fields.Shard | None = setting(None, "Score only every Nth image, from image I. Images count from 0.", "I/N")


class SelectSettings(_RowSettings):
    n: Count = setting(..., "How many images to pick.", "N")


class ReviewSettings(Targets, ModelSettings, RuntimeSettings):
    n: Count = setting(30, "How many images to show.", "N")
    labels: bool = setting(False, "Show the images whose label looks wrong, and those that were set aside.")
    output: Text = setting("review.html", "Where to save the page.", "FILE")
    train: fields.Sources = _moved_train()


class TeachSettings(RuntimeSettings):
    model: Text | None = setting(None, "The checkpoint to teach.", "FILE", shown=DEFAULT_CHECKPOINT)
    data: fields.Sources = setting((), "Labelled images, like SRC. Repeatable.", "SRC")
    unknown: fields.Sources = _unknown()
    forget: fields.Sources = setting((), "Images to remove from the model. Repeatable.", "SRC")
    groups: str | None = _groups(shown="the model's own rule")
    train: fields.Sources = _moved_train()
    val: Text | None = setting(None, "Where the model's calibration images are now.", "SRC", shown="where they were")
    output: Text | None = _checkpoint(shown="--model")
    report: Text | None = _report()


class ExportSettings(Targets, ModelSettings):
    output: Text = setting(..., "Where to save it: FILE.onnx, or FILE.safetensors for a checkpoint to hand on.", "FILE")
    float32: bool = setting(False, "Use no float64 anywhere, for runtimes that lack it, such as TensorRT.")


class EvaluateSettings(Targets, ModelSettings, RuntimeSettings):
    require: fields.Words = setting(
        (), "Exit with 1 unless this holds, such as 'in_distribution.accuracy>=0.9'. Repeatable.", "EXPR"
    )
    against: Text | None = setting(None, "An earlier checkpoint, to compare with on the same images.", "FILE")
    output: Text | None = _report()
    rows: Text | None = setting(None, "Save each image's row, with its set and its given label.", "FILE")
    html: Text | None = setting(None, "Save an HTML page with plots and thumbnails.", "FILE")
    plots: Text | None = setting(None, "Save the plots in this folder, as PNG and SVG.", "FOLDER")
    baselines: fields.Words = setting(
        (),
        "Other OOD scores to compare with: all, or some of max_softmax, max_logit, entropy, energy, and with "
        "--train ddu, ddu_diagonal, laplace, mahalanobis, knn, vim, fdbd.",
        "NAME,...",
        MEASUREMENTS,
    )
    train: Text | None = setting(None, "The training images, to fit the baselines on.", "SRC", MEASUREMENTS)
    ambiguous: Text | None = setting(
        None, "Known images that fit several classes, to measure too.", "SRC", MEASUREMENTS
    )
    corruptions: bool = setting(False, "Also measure --data under 19 corruptions at 5 severities.", panel=MEASUREMENTS)
    corrupted: Text | None = setting(None, "Also measure cifar10-c, cifar100-c or a local copy.", "SRC", MEASUREMENTS)
    corruption_images: Count | None = setting(
        None, "Images for each corruption.", "N", MEASUREMENTS, shown=f"{CORRUPTION_IMAGES}; all with --corrupted"
    )


class CalibrateSettings(_Coverage, ModelSettings, RuntimeSettings):
    groups: str | None = _groups()
    unlabelled: bool = setting(False, "Ignore the labels, for example where subfolders are not classes.")
    output: Text | None = _checkpoint(shown="--model")
    report: Text | None = _report()


class DriftSettings(_FalseAlarm, ModelSettings, RuntimeSettings):
    level: fields.Level = setting(0.05, "The share of unchanged batches that may be called drift.", "RATE")
    output: Text | None = _report()


class _NetworkSettings(Settings):
    weights: Text | None = _network_file("Your own state dict for --backbone. FILE:KEY picks one of several.")
    classes: Text | None = _network_file("The names of the network's outputs, one per line or as JSON.")
    image_size: fields.ImageSize | None = _preprocessing("The side of the input, in pixels.", "N")
    framing: Framing | None = _preprocessing(
        "How a picture is fitted to the input: crop its centre, squash it, or pad it with black."
    )
    resize: fields.ImageSize | None = _preprocessing(
        "Resize to this before cropping --image-size: the short side, both with squash, the long one with pad.", "N"
    )
    interpolation: Interpolation | None = _preprocessing("The filter that resizes pictures.")
    mean: fields.Means | None = _preprocessing("Subtract this from pixels on the scale 0 to 1.", "R,G,B")
    std: fields.Deviations | None = _preprocessing("Divide pixels by this after subtracting --mean.", "R,G,B")
    bit_depth: fields.BitDepth | None = _bit_depth()
    seed: fields.Seed = setting(
        0,
        "The random seed. On one machine, the same seed and images give the same model.",
        "N",
        traits=Trait.SET_BY_RUN,
    )
    output: Text | None = _checkpoint()


class BackboneSettings(_NetworkSettings):
    """A new network."""

    backbone: Text = setting(..., f"The classifier. {_NETWORKS}", "NAME", BACKBONE)


class AttachSettings(BackboneSettings):
    heads: fields.HeadCount = setting(DEFAULT_HEADS, _HEADS, "N")
    data: fields.Sources = setting((), "Labelled images, to show the classifier's accuracy on. Repeatable.", "SRC")


class TrainingSettings(Settings):
    """The settings of `finetune` that need no resolving. Its plan inherits them."""

    members: fields.MemberCount = setting(1, "Train a deep ensemble of this many networks.", "N", TRAINING)
    new_heads: bool = setting(False, "Start new heads even if the model knows the classes.", panel=TRAINING)
    head_lr: fields.Positive = setting(
        DEFAULT_HEAD_LR, "The learning rate of the heads. The defaults raise it for small features.", "RATE", TRAINING
    )
    weight_decay: fields.NonNegative = setting(0.01, "The weight decay of AdamW.", "X", TRAINING)
    repulsion_space: RepulsionSpace = setting(
        "probabilities", "Which outputs of the heads repel each other.", panel=TRAINING, methods=("fs-rlle",)
    )
    optimizer: Literal["sgd", "adam"] = _from_scratch("sgd", "The optimiser that trains a network from scratch.")
    scratch_decay: fields.NonNegative = _from_scratch(5e-4, "The L2 weight decay of --optimizer.", "X")
    compile: Literal["auto", "always", "never"] = _not_frozen(
        "auto", "Whether to use torch.compile. auto does for long runs on CUDA.", panel=RUNNING, traits=Trait.MAY_CHANGE
    )
    resume: bool = setting(False, "Continue an interrupted run of the same command.", traits=_OUTPUT)


class FinetuneSettings(TrainingSettings, RuntimeSettings, _NetworkSettings):
    """What the user asks of `finetune`, and so every key of a recipe."""

    backbone: Text | None = setting(
        None, f"The network to start from. {_NETWORKS}", "NAME", BACKBONE, Trait.NEW_NETWORK, DEFAULT_BACKBONE
    )
    model: Text | None = setting(
        None,
        "Continue this checkpoint, with its lessons. With --backbone, move them to that network.",
        "FILE",
        BACKBONE,
        _INPUT,
    )
    resolution: Count | None = _resolution()
    data: fields.Sources = setting(
        (),
        "The training images, such as a folder with one subfolder per class. Repeatable.",
        "SRC",
        IMAGES,
        _INPUT,
        "those of --model, else digits",
    )
    unknown: fields.Sources = _unknown(panel=IMAGES, traits=_INPUT)
    train: fields.Sources = _moved_train(panel=IMAGES, traits=_OUTPUT)
    val: Text | None = setting(None, "Other images of the same classes, to calibrate on.", "SRC", IMAGES, _INPUT)
    holdout: fields.Share | None = setting(
        None,
        "Calibrate on this share of --data, and train on the rest.",
        "SHARE",
        IMAGES,
        shown=f"all, out of fold, on a frozen backbone; else {USUAL_HOLDOUT}",
    )
    groups: str | None = _groups(panel=IMAGES)
    unlabelled: bool = setting(False, "Ignore the labels, and keep the model's own predictions.", panel=IMAGES)
    repulsion: fields.Sources = setting(
        (),
        "Unlabelled images of other things, or textures, dtd, generated, patches[:N], noise or train. Repeatable.",
        "SRC",
        IMAGES,
        Trait.MAY_CHANGE,
        "generated and patches",
        methods=("fs-rlle",),
    )
    repulsion_images: Count | None = setting(
        None,
        "The most images to take from each --repulsion source.",
        "N",
        IMAGES,
        shown="{joint}; up to {heads} in heads mode".format(**REPULSION_IMAGES),
        methods=("fs-rlle",),
    )
    method: Method | None = setting(
        None,
        "How the heads are kept apart. fs-rlle repels their outputs, rlle their weights, and lle nothing. "
        "sub-ensemble gives each its own batches. map trains one head.",
        panel=TRAINING,
        shown=f"{DEFAULT_METHOD}; map with --members",
    )
    mode: Literal["auto", Mode] = setting(
        "auto",
        "branch keeps a network's predictions, and trains a copy of its last stage. heads freezes the backbone, joint "
        "finetunes it too, and scratch trains it from random weights. auto keeps the predictions of a network that "
        "knows the classes; else it is heads on a CPU and joint on a GPU.",
        panel=TRAINING,
    )
    epochs: Count | None = setting(
        None,
        "Passes over the training images. In heads mode it overrules --head-epochs and --head-steps.",
        "N",
        TRAINING,
        Trait.TRAINS_BACKBONE,
        "up to 10 for a branch, {joint} in joint mode, {scratch} from scratch".format(**BACKBONE_EPOCHS),
    )
    heads: fields.HeadCount | None = setting(None, _HEADS, "N", shown=f"{DEFAULT_HEADS}, or as --model has; 1 a member")
    head_epochs: Count = setting(10, "Train the heads for at least this many epochs.", "N", TRAINING)
    head_steps: Count | None = setting(
        None,
        "Train the heads for at least this many steps.",
        "N",
        TRAINING,
        shown=f"{QUICK_HEAD_STEPS}; {LONG_HEAD_STEPS} with another --head-lr",
    )
    augment: Augmentation | None = _not_frozen(
        None,
        "The data augmentation while a backbone trains.",
        panel=TRAINING,
        shown="crop; shift for a pretrained network of up to 64 pixels",
    )
    exposure_weight: fields.NonNegative = setting(
        0.5,
        "The weight of the term that makes the heads' mean unsure on the repulsion images. 0 is the paper's loss.",
        "G",
        TRAINING,
        modes=("branch", "joint"),
        methods=("fs-rlle",),
    )
    head_batch_size: Count | None = setting(
        None, "Training images in each step of the heads.", "N", TRAINING, shown="{} to {}".format(*HEAD_BATCH_SIZES)
    )
    backbone_lr: fields.Positive | None = _not_frozen(
        None,
        "The learning rate of the backbone.",
        "RATE",
        TRAINING,
        shown="{joint}; for a branch, by its width; from scratch {sgd} with sgd, {adam} with adam".format(
            **BACKBONE_LR
        ),
    )
    repulsion_weight: fields.Weight | None = setting(
        None,
        "The repulsion's weight in the loss: a number, or 1/N for one over the number of training images.",
        "G",
        TRAINING,
        shown=f"{LEAST_REPULSION_WEIGHT}, or {EXPOSED_REPULSION_WEIGHT} with exposure, or 1/N if that is more",
        methods=("fs-rlle", "rlle"),
    )
    novelty: Novelty | None = setting(
        None,
        _NOVELTY,
        panel=TRAINING,
        traits=Trait.MAY_CHANGE,
        shown="fused; guided with --unknown; trained for a network that knows the classes; local for one class",
    )
    lr_drops: fields.Epochs | None = _from_scratch(
        None, "The epochs after which the learning rate falls to a tenth, or none.", "N,...", shown="at 50% and 80%"
    )
    report: Text | None = _report()


class VectorSettings(Settings):
    """The settings of `fit_vectors`, which has no command."""

    method: Literal["fs-rlle", "rlle", "lle", "map"] = "fs-rlle"
    heads: fields.HeadCount = DEFAULT_HEADS
    members: fields.MemberCount = 1
    hidden: Annotated[tuple[Count, ...], Field(min_length=1)] = (128, 128, 128)
    steps: Count = 3000
    batch_size: Count = 64
    lr: fields.Positive = 1e-3
    weight_decay: fields.NonNegative = 0.01
    repulsion_weight: fields.NonNegative = 0.05  # At 1 / rows, the heads still agree in parts of the box.
    seed: fields.Seed = 0
