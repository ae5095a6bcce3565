"""The options that several commands share. None means "not given", so that a recipe can fill it in."""

from typing import Annotated, Any

import typer

from rlle.config import DEFAULT_MODEL, FinetuneSettings, Novelty, Precision
from rlle.reports.formats import Format

DEFAULT_CHECKPOINT = f"$RLLE_MODEL, else {DEFAULT_MODEL}"
NETWORK, RUNNING = "Backbone", "Running"


def option(*names: str, help: str, metavar: str | None = None, panel: str | None = None, default: str = "") -> Any:
    return typer.Option(*names, help=help, metavar=metavar, rich_help_panel=panel, show_default=default or False)


def switch(name: str, help: str, panel: str | None = None) -> Any:
    return option(name, help=help, metavar=" ", panel=panel)  # A blank, or the help would suggest a value.


def setting(name: str, help: str, metavar: str | None = None, panel: str | None = None, default: str = "") -> Any:
    """Declare the flag of one setting. Its help shows the setting's own default."""
    value = FinetuneSettings.model_fields[name].default
    shown = default or ("" if value in (None, ()) else f"{value:g}" if isinstance(value, float) else str(value))
    return option("--" + name.replace("_", "-"), help=help, metavar=metavar, panel=panel, default=shown)


BACKBONE_HELP = "Such as resnet18, vit_b_16, resnet50.a1_in1k, torchvision:convnext_tiny or hf:facebook/dinov2-small."

Model = Annotated[str | None, option("--model", help="The checkpoint.", metavar="FILE", default=DEFAULT_CHECKPOINT)]
CheckpointOutput = Annotated[
    str | None,
    option("-o", "--output", help="Where to save the checkpoint.", metavar="FILE", default=DEFAULT_CHECKPOINT),
]
Heads = Annotated[int | None, setting("heads", "How many heads.", "N")]
Seed = Annotated[int | None, setting("seed", "The same seed gives the same model.", "N")]

Weights = Annotated[str | None, setting("weights", "Your own state dict for the backbone.", "FILE", NETWORK)]
Classes = Annotated[str | None, setting("classes", "Its classifier's class names, one per line.", "FILE", NETWORK)]
_ITS_OWN = "the backbone's"
ImageSize = Annotated[int | None, setting("image_size", "The input's side in pixels.", "N", NETWORK, _ITS_OWN)]
Mean = Annotated[str | None, setting("mean", "Subtracted from pixels in 0..1.", "R,G,B", NETWORK, _ITS_OWN)]
Std = Annotated[str | None, setting("std", "What they are then divided by.", "R,G,B", NETWORK, _ITS_OWN)]
BitDepth = Annotated[
    int | None, setting("bit_depth", "Bits in use in 16-bit images.", "N", NETWORK, "as in the training images")
]

Resolution = Annotated[
    int | None, setting("resolution", "Shrink larger images to this short side first.", "N", NETWORK, "the model's")
]

Device = Annotated[str | None, setting("device", "auto, cpu, cuda, cuda:N or mps.", "NAME", RUNNING)]
PrecisionChoice = Annotated[
    Precision | None, setting("precision", "auto is bf16 where the hardware has it.", panel=RUNNING)
]
BatchSize = Annotated[
    int | None,
    setting("batch_size", "Images per backbone pass.", "N", RUNNING, "8 on a CPU, 128 on CUDA; more if tiny"),
]
Workers = Annotated[int | None, setting("workers", "Threads that decode images.", "N", RUNNING, "by the cores")]
SkipUnreadable = Annotated[
    bool, switch("--skip-unreadable", "Exit with 0, not 3, when some files can't be read.", panel=RUNNING)
]

FalseAlarm = Annotated[
    float, typer.Option(metavar="RATE", help="The share of in-distribution images that may be called unknown.")
]
Coverage = Annotated[float, typer.Option(metavar="SHARE", help="How often a label set must hold the true class.")]
NoveltyChoice = Annotated[
    Novelty | None, option("--novelty", help="The score that decides what is unknown.", default="the model's")
]

Sources = Annotated[
    list[str],
    typer.Argument(metavar="SRC...", help="Folders, files, globs, tables, archives, or - for paths on standard input."),
]
RowFormat = Annotated[
    Format | None, option("--format", help="How to print the rows.", default="table on a terminal, else jsonl")
]
TopK = Annotated[int | None, option("--top-k", help="Add the K most probable classes.", metavar="K")]
RowOutput = Annotated[
    str | None, option("-o", "--output", help="Write the rows here; as CSV if it ends in .csv.", metavar="FILE")
]
_REPORT_HELP = "Save the JSON report here instead of piping it."
Report = Annotated[str | None, option("--report", help=_REPORT_HELP, metavar="FILE")]
ReportOutput = Annotated[str | None, option("-o", "--output", help=_REPORT_HELP, metavar="FILE")]
