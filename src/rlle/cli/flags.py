"""The flags of the commands. Those that are settings follow from their declarations in `rlle.settings`."""

import inspect
from collections.abc import Callable, Sequence
from copy import copy
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

import typer
from typer.core import TyperCommand, TyperGroup, TyperOption

from rlle.cli.help import command_help, group_help
from rlle.errors import InputError, listing
from rlle.reports.formats import Format
from rlle.settings import RUNNING
from rlle.settings.fields import Option, PathLike, Settings, flag_of

Command = TypeVar("Command", bound=Callable[..., None])


class Group(TyperGroup):
    def get_help(self, ctx: Any) -> str:
        return group_help(self, ctx)


class StrictCommand(TyperCommand):
    """Refuses two values for an option that takes one. The parser would keep the last, in silence."""

    def get_help(self, ctx: Any) -> str:
        return command_help(self, ctx)

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        counting = copy(self)
        counting.params = [copy(each) for each in self.params]
        single = [each for each in counting.params if isinstance(each, TyperOption) and not each.multiple]
        for each in single:
            each.multiple = True
        values = counting.make_parser(ctx).parse_args(list(args))[0]
        for each in single:
            if len(different := dict.fromkeys(map(str, values.get(str(each.name), ())))) > 1:
                raise InputError(f"{each.opts[-1]} takes one value, and is given {listing(different)}. Keep one.")
        return super().parse_args(ctx, args)


def option(*names: str, help: str, metavar: str | None = None, panel: str | None = None, default: str = "") -> Any:
    return typer.Option(*names, help=help, metavar=metavar, rich_help_panel=panel, show_default=default or False)


def switch(name: str, help: str, panel: str | None = None) -> Any:
    return option(name, help=help, panel=panel)


def with_flags(settings: type[Settings]) -> Callable[[Command], Command]:
    """Give a command one flag for each of `settings`. Their values arrive in its `**options`."""

    def decorate(command: Command) -> Command:
        *own, _ = inspect.signature(command).parameters.values()
        parameters = [*own, *(_parameter(settings, name, each) for name, each in settings.options().items())]
        keywords = [each.replace(kind=each.KEYWORD_ONLY) for each in parameters]
        command.__signature__ = inspect.Signature(keywords)  # type: ignore[attr-defined]
        return command

    return decorate


def given(options: dict[str, Any]) -> dict[str, Any]:
    """Drop the flags that were not given, so that they can't overrule a recipe."""
    return {name: value for name, value in options.items() if value is not False and value not in (None, [])}


def _parameter(settings: type[Settings], name: str, declared: Option) -> inspect.Parameter:
    kind, field = settings.input_type(name), settings.model_fields[name]
    if kind not in (bool, int, float) and get_origin(kind) is not Literal:
        kind = list[str] if {Sequence[PathLike], Sequence[str]} & set(get_args(kind)) else str
    value = None if field.is_required() or kind is bool or field.default == () else field.default
    flag = option(
        *(("-o", "--output") if name == "output" else (flag_of(name),)),
        help=declared.help,
        metavar=declared.metavar,
        panel=declared.panel,
        default=declared.shown or ("" if value is None else str(value)),
    )
    default = inspect.Parameter.empty if field.is_required() else False if kind is bool else None
    annotation = Annotated[kind | None if default is None else kind, flag]  # type: ignore[valid-type]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


Sources = Annotated[
    list[str],
    typer.Argument(metavar="SRC", help="Folders, files, globs, tables, archives, or - for paths on standard input."),
]
SkipUnreadable = Annotated[
    bool, switch("--skip-unreadable", "Exit with 0, not 3, when some files can't be read.", panel=RUNNING)
]
RowFormat = Annotated[
    Format | None, option("--format", help="How to print the rows.", default="table on a terminal, else jsonl")
]
RowOutput = Annotated[
    str | None, option("-o", "--output", help="Write the rows to this file; as CSV if it ends in .csv.", metavar="FILE")
]
