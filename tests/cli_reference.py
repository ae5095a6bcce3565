"""Print docs/cli.md from the commands' own help. `make docs` saves it, and a test keeps it current."""

from typing import Literal, get_args, get_origin

import typer

from rlle.cli.main import app


def _choices(annotation):
    return get_args(annotation) if get_origin(annotation) is Literal else ()


def _row(parameter):
    value = parameter.metavar or " / ".join(_choices(parameter.type_descriptor.annotation))
    names = ", ".join(parameter.opts) if parameter.opts[0].startswith("-") else ""
    shown = parameter.show_default
    default = shown if isinstance(shown, str) else parameter.default if shown else None
    default = "required" if parameter.required else "" if default is None or default is False else default
    return f"| `{f'{names} {value}'.strip()}` | {parameter.help} | {default} |"


def reference():
    lines = [
        "# Commands",
        "",
        "As `rlle COMMAND --help` has them. `--debug` goes anywhere, and shows a failure's traceback.",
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


if __name__ == "__main__":
    print(reference(), end="")
