"""Write the two files that follow from the settings and the commands. A test fails while either is out of date.

make generated
"""

import inspect
import re
from pathlib import Path
from typing import Literal, get_args, get_origin

import typer

from rlle import settings
from rlle.cli.main import app
from rlle.settings import serving

ROOT = Path(__file__).parents[1]

# The classes of settings to write, with those that it takes as arguments of their own.
_FUNCTIONS = {
    "Runtime": (),
    "Model": (),
    "Teach": (),
    "Export": ("output",),
    "Drift": (),
    "Calibrate": (),
    "Evaluate": (),
    "Review": (),
    "Scorer": ("model",),
    "Select": ("n",),
    "Score": (),
    "Serve": (),
    "Attach": ("backbone",),
    "Finetune": (),
    "Vector": (),
}
_OPTIONS_HEADER = '''"""The settings as typed keyword arguments. `make generated` writes this file: do not edit it."""

from collections.abc import Sequence
from typing import Literal, TypedDict

from rlle.settings import PathLike
'''


def settings_of(name):
    return (vars(settings) | vars(serving))[f"{name}Settings"]


def keyword_arguments():
    text, classes = _OPTIONS_HEADER, {}
    for name, own in _FUNCTIONS.items():
        declared = settings_of(name)
        fields = {field: _spelt(declared.input_type(field)) for field in declared.model_fields if field not in own}
        bases, own_fields = [], dict(fields)
        for base, theirs in sorted(classes.items(), key=lambda entry: -len(entry[1])):
            if theirs.items() < fields.items() and theirs.keys() & own_fields.keys():
                bases.append(base)
                own_fields = {field: kind for field, kind in own_fields.items() if field not in theirs}
        text += f"\n\nclass {name}Options({', '.join(bases) or 'TypedDict'}, total=False):\n"
        text += "".join(f"    {field}: {kind} | None\n" for field, kind in own_fields.items())
        classes[f"{name}Options"] = fields
    return text


def _spelt(kind):
    text = inspect.formatannotation(kind).replace("str | os.PathLike[str]", "PathLike").replace("'", '"')
    return re.sub(r"(typing|collections\.abc)\.", "", text)


def _choices(annotation):
    return get_args(annotation) if get_origin(annotation) is Literal else ()


def _row(parameter):
    value = parameter.metavar or " / ".join(_choices(parameter.type_descriptor.annotation))
    value += "..." if parameter.nargs == -1 else ""
    names = ", ".join(parameter.opts) if parameter.opts[0].startswith("-") else ""
    shown = parameter.show_default
    default = shown if isinstance(shown, str) else parameter.default if shown else None
    default = "required" if parameter.required else "" if default is None or default is False else default
    return f"| `{f'{names} {value}'.strip()}` | {parameter.help} | {default} |"


def command_reference():
    lines = [
        "# Commands",
        "",
        "This page is generated from `rlle COMMAND --help`. Every command also takes `--debug`, which shows the",
        "traceback of a failure.",
    ]
    for name, command in typer.main.get_command(app).commands.items():
        lines += [
            "",
            f"## `{name}`",
            "",
            " ".join(command.help.split()),
            "",
            "| Argument | Meaning | Default |",
            "|---|---|---|",
        ]
        lines += map(_row, command.params)
    return "\n".join(lines) + "\n"


FILES = {ROOT / "src/rlle/settings/keywords.py": keyword_arguments, ROOT / "docs/cli.md": command_reference}

if __name__ == "__main__":
    for path, content in FILES.items():
        path.write_text(content(), encoding="utf-8")
