"""What `--help` shows: a command's examples, then the few options that most people need, then the rest in panels."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.panel import Panel
from rich.table import Table
from rich.text import Text
from typer.core import TyperArgument, TyperOption

from rlle.settings import BACKBONE, IMAGES, MEASUREMENTS, RUNNING, SCRATCH, TRAINING

Parameter = TyperArgument | TyperOption

MAIN = "Main options"
VERDICTS = "Verdicts"
GATES = "Gates"
OUTPUT = "Output"
SERVER = "Server"
OTHER = "More options"
_PANEL_ORDER = (
    MAIN,
    SERVER,
    BACKBONE,
    IMAGES,
    TRAINING,
    SCRATCH,
    VERDICTS,
    GATES,
    OUTPUT,
    MEASUREMENTS,
    OTHER,
    RUNNING,
)

# These options have the same panel in every command, and come first in it.
_SHARED_PANELS = {
    VERDICTS: ("novelty", "false_alarm", "coverage", "per_class", "max_error", "error_confidence"),
    GATES: ("require", "max_unknown"),
    IMAGES: ("data", "val", "groups", "unlabelled", "bit_depth", "resolution"),
    OUTPUT: ("output", "report", "rows", "plots", "format", "top_k"),
    TRAINING: ("mode", "epochs", "method"),
    RUNNING: ("device", "precision", "shard", "resume"),
}


@dataclass(frozen=True)
class Opening:
    """How the help of one command starts."""

    examples: tuple[str, ...]
    main: tuple[str, ...]
    """The names of the parameters that most people need, in order."""
    rest: str = OTHER
    """The panel for the options that have none of their own."""


OPENINGS = {
    "finetune": Opening(
        ("--data photos/train", "--data photos/train --unknown other-things/"),
        ("data", "backbone", "unknown", "groups", "output"),
        rest=TRAINING,
    ),
    "score": Opening(
        ("inbox/", "inbox/ --false-alarm 0.02 -o rows.csv"),
        ("sources", "model", "false_alarm", "max_error", "output"),
    ),
    "evaluate": Opening(
        ("--data photos/test --ood other-things/ --html report.html",),
        ("data", "ood", "model", "html", "against"),
    ),
    "serve": Opening(
        ("--port 8080",),
        ("model", "host", "port"),
        rest=SERVER,
    ),
    "review": Opening(
        ("inbox/", "--labels"),
        ("sources", "model", "n", "labels", "output"),
        rest=IMAGES,
    ),
    "teach": Opening(
        ("labels.csv -o next.safetensors", "--unknown other-things/"),
        ("sources", "unknown", "model", "output"),
        rest=IMAGES,
    ),
    "calibrate": Opening(("--data from-the-field/",), ("data", "model", "output")),
    "drift": Opening(("todays-images/",), ("sources", "model", "level")),
    "select": Opening(("unlabelled/ -n 50 -o to-label.csv",), ("sources", "n", "model", "output")),
    "attach": Opening(
        ("--backbone timm:resnet50 --weights best.pt --classes classes.txt",),
        ("backbone", "weights", "classes", "data", "output"),
        rest=BACKBONE,
    ),
    "export": Opening(("-o model.onnx",), ("output", "model", "float32")),
    "info": Opening(("rlle.safetensors --json",), ("file", "json")),
    "run": Opening(("toy", "dirty-mnist --preset cpu"), ("recipe", "preset", "data", "output")),
    "demo": Opening(("-o rlle-demo",), ("output",)),
}

# The commands, as `rlle --help` lists them.
COMMAND_PANELS = {
    "Train and use a model": ("finetune", "score", "evaluate", "serve"),
    "Improve it": ("review", "teach", "select"),
    "Look after it": ("calibrate", "drift", "export", "info"),
    "Other starting points": ("demo", "attach", "run"),
}
_FIRST_STEPS = (
    "rlle finetune --data photos/   # one subfolder per class",
    "rlle score inbox/              # a verdict for each image",
    "rlle review inbox/             # a page on which to label the doubtful ones",
    "rlle teach labels.csv          # learn from those labels",
)
_NAME_WIDTH = 24


def examples_of(name: str) -> list[str]:
    """Return the example command lines of the command called `name`."""
    return [f"rlle {name} {arguments}" for arguments in OPENINGS[name].examples]


def panels_of(name: str, parameters: Iterable[Parameter]) -> dict[str, list[Parameter]]:
    """Sort the `parameters` of the command called `name` into its panels, in the order of the help."""
    opening = OPENINGS[name]
    by_name = {str(each.name): each for each in parameters}
    panels: dict[str, list[Parameter]] = {title: [] for title in _PANEL_ORDER}
    panels[MAIN] = [by_name.pop(each) for each in opening.main]
    for title, shared in _SHARED_PANELS.items():
        panels[title] = [by_name.pop(each) for each in shared if each in by_name]
    for parameter in by_name.values():
        panels[parameter.rich_help_panel or opening.rest].append(parameter)
    return {title: members for title, members in panels.items() if members}


def spelling(parameter: Parameter) -> str:
    """Return what a user types for `parameter`, such as `-o, --output FILE`."""
    if isinstance(parameter, TyperArgument):
        return f"{parameter.metavar}..." if parameter.nargs == -1 else str(parameter.metavar)
    flags = ", ".join(sorted(parameter.opts, key=len))
    return flags if parameter.is_flag else f"{flags} {parameter.metavar or 'NAME'}"


def meaning(parameter: Parameter) -> str:
    """Return the help of `parameter`, with any choices that it does not name."""
    text = parameter.help or ""
    choices = [str(each) for each in parameter.type_descriptor.choices or ()]
    if set(choices) <= set(text.replace(",", " ").replace(".", " ").split()):
        return text
    return f"{text} One of {', '.join(choices[:-1])} or {choices[-1]}."


def default_of(parameter: Parameter) -> str:
    """Return the default of `parameter` in words, or nothing if it has none to show."""
    if isinstance(parameter.show_default, str):
        return parameter.show_default
    return str(parameter.default) if parameter.show_default and parameter.default else ""


def command_help(command: Any, context: Any) -> str:
    """Lay out the help of one of typer's commands, for the `context` in which it was asked for."""
    panels = panels_of(command.name, command.params)
    boxes = [_panel(title, map(_option_row, members)) for title, members in panels.items()]
    return _page(command, context, examples_of(command.name), boxes)


def group_help(group: Any, context: Any) -> str:
    """Lay out `rlle --help` from typer's `group` of the commands, for the `context` in which it was asked for."""
    boxes = []
    for title, names in COMMAND_PANELS.items():
        rows = [(name, Text(group.commands[name].help.partition("\n")[0])) for name in names]
        boxes.append(_panel(title, rows))
    boxes.append(_panel("Options", map(_option_row, group.get_params(context))))
    return _page(group, context, _FIRST_STEPS, boxes)


def _option_row(parameter: Parameter) -> tuple[str, Text]:
    text = Text(meaning(parameter))
    if parameter.required:
        text.append(" [required]", "red")
    elif default := default_of(parameter):
        text.append(f" [default: {default}]", "dim")
    return spelling(parameter), text


def _panel(title: str, rows: Iterable[tuple[str, Text]]) -> Panel:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold cyan", max_width=_NAME_WIDTH, overflow="fold")
    table.add_column(overflow="fold")
    for name, text in rows:
        table.add_row(Text(name), text)
    return Panel(table, title=title, title_align="left", border_style="dim")


def _page(command: Any, context: Any, examples: Iterable[str], panels: Iterable[Panel]) -> str:
    summary, *details = (" ".join(paragraph.split()) for paragraph in command.help.split("\n\n"))
    parts: list[RenderableType] = [Text(command.get_usage(context), "bold"), "", Text(summary), ""]
    parts += [Padding(Text(line, "green"), (0, 0, 0, 2)) for line in examples]
    for paragraph in details:
        parts += ["", Text(paragraph)]
    console = Console(highlight=False)
    with console.capture() as captured:
        console.print(Group(*parts, "", *panels))
    return "\n".join(line.rstrip() for line in captured.get().splitlines())
