"""Settings from a YAML file."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import yaml

from rlle.config import FinetuneSettings, PathLike
from rlle.errors import InputError
from rlle.runtime.text import read_text

Parsed = TypeVar("Parsed")

EXPERIMENTS = Path(__file__).parents[1] / "recipes"
EVERYDAY = EXPERIMENTS / "everyday"

_MAX_RECIPE_BYTES = 1 << 20
_NULLS = ("", "~", "null", "Null", "NULL")


def find_recipe(recipe: PathLike) -> Path:
    """A path that exists wins over a shipped recipe's name."""
    name = os.fspath(recipe)
    if Path(name).is_file() or Path(name).name != name:
        return Path(name)
    if name in shipped(EXPERIMENTS):
        raise InputError(f"{name} is a whole experiment. Run it with `rlle run {name}`.")
    return shipped(EVERYDAY).get(name, Path(name))


def shipped(folder: Path) -> dict[str, Path]:
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def parse_yaml(path: Path, parse: Callable[[str], Parsed]) -> Parsed:
    text = read_text(path, kind="recipe", limit=_MAX_RECIPE_BYTES).replace("\N{NO-BREAK SPACE}", " ")
    try:
        return parse(text)
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{path}, line {mark.line + 1}" if mark else str(path)
        raise InputError(f"{place}: not valid YAML: {getattr(error, 'problem', 'it is unreadable')}.") from error


def read_recipe(path: Path) -> dict[str, Any]:
    """Return a recipe's checked settings. Keys are the flags' names, with hyphens or underscores."""
    # Values stay text until the settings type them. YAML's own guesses would read a folder called "no"
    # as False, and "1e-3" as a word.
    root = parse_yaml(path, lambda text: yaml.compose(text, Loader=yaml.BaseLoader))
    if not isinstance(root, yaml.MappingNode):
        raise InputError(f"{path} holds no settings. Write one per line, such as `backbone: resnet18.a1_in1k`.")
    values: dict[str, Any] = {}
    for key_node, node in root.value:
        place = f"{path}, line {key_node.start_mark.line + 1}"
        key = str(_scalar(key_node, place)).strip().lstrip("-").replace("-", "_")
        if key in values:
            raise InputError(f"{place}: '{key}' is set twice. Keep one; a list is written [a, b].")
        is_list = isinstance(node, yaml.SequenceNode)
        values[key] = [_scalar(entry, place) for entry in node.value] if is_list else _scalar(node, place)
        FinetuneSettings.checked({key: values[key]}, origin=place)
    return values


def _scalar(node: yaml.Node, place: str) -> str | None:
    if not isinstance(node, yaml.ScalarNode):
        raise InputError(f"{place}: settings don't nest. Give a value or a list of values.")
    return None if not node.style and node.value in _NULLS else str(node.value)
