"""Write the two files that follow from the settings and the commands. A test fails while either is out of date.

make generated
"""

import inspect
import re
from collections import Counter
from pathlib import Path

import typer

from rlle import settings
from rlle.cli import help as help_pages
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

from rlle.settings.fields import PathLike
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


def _row(parameter):
    default = "required" if parameter.required else help_pages.default_of(parameter)
    return f"| `{help_pages.spelling(parameter)}` | {help_pages.meaning(parameter)} | {default} |"


def _table(rows):
    return ["| Argument | Meaning | Default |", "|---|---|---|", *rows, ""]


def _shared_rows(commands):
    """Return the row of each flag that means the same in several commands, leaving aside their main options."""
    rows = Counter()
    for name, command in commands.items():
        panels = help_pages.panels_of(name, command.params)
        del panels[help_pages.MAIN]
        rows.update((each.opts[-1], _row(each)) for members in panels.values() for each in members)
    shared = {}
    for (flag, row), count in rows.most_common():
        if count > 1:
            shared.setdefault(flag, row)
    return shared


def _command_section(name, command, shared):
    rows = []
    flags = []
    for members in help_pages.panels_of(name, command.params).values():
        for parameter in members:
            if shared.get(parameter.opts[-1]) == _row(parameter):
                flags.append(f"`{parameter.opts[-1]}`")
            else:
                rows.append(_row(parameter))
    examples = [f"    {line}" for line in help_pages.examples_of(name)]
    lines = [f"## `{name}`", "", " ".join(command.help.split()), "", *examples, "", *_table(rows)]
    if flags:
        lines += [f"[Shared options](#shared-options): {', '.join(flags)}.", ""]
    return lines


def command_reference():
    commands = typer.main.get_command(app).commands
    shared = _shared_rows(commands)
    lines = [
        "# Commands",
        "",
        "This page is generated from `rlle COMMAND --help`. Every command also takes `--debug`, which shows the",
        "traceback of a failure. SRC is any [source of images](inputs.md).",
        "",
    ]
    for name, command in commands.items():
        lines += _command_section(name, command, shared)
    lines += ["## Shared options", "", *_table(row for _, row in sorted(shared.items()))]
    return "\n".join(lines)


FILES = {ROOT / "src/rlle/settings/keywords.py": keyword_arguments, ROOT / "docs/cli.md": command_reference}

if __name__ == "__main__":
    for path, content in FILES.items():
        path.write_text(content(), encoding="utf-8")
