"""The settings of `finetune`, from its options and from a YAML recipe."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args, get_origin

import yaml

from rlle.errors import InputError
from rlle.models.backbones.scratch_family import NETWORKS
from rlle.runtime.files import read_text
from rlle.settings import DEFAULT_BACKBONE, FinetuneSettings, model_path
from rlle.settings.fields import PathLike, Trait, flag_of

Parsed = TypeVar("Parsed")

EXPERIMENTS = Path(__file__).parents[1] / "recipes"
EVERYDAY = EXPERIMENTS / "everyday"

_MAX_RECIPE_BYTES = 1 << 20
_NULLS = ("", "~", "null", "Null", "NULL")


def merge_settings(recipe: PathLike | None, options: Mapping[str, Any]) -> FinetuneSettings:
    """Return what the user asks for: options overrule the recipe, which overrules the defaults."""
    values = read_recipe(find_recipe(recipe)) if recipe else {}
    given = {key: value for key, value in options.items() if value is not None}
    # Naming where to start overrules the recipe's whole choice of it.
    backbone_only = FinetuneSettings.names_with(Trait.NEW_NETWORK)
    for key in backbone_only if "model" in given else ("model",) if "backbone" in given else ():
        values.pop(key, None)
    settings = FinetuneSettings.checked(values | given)

    if settings.train and settings.backbone and not settings.model:
        raise InputError("--train says where the images of --model are now. For training images, use --data.")
    if settings.mode == "scratch" and (not settings.backbone or settings.weights):
        raise InputError(
            f"--mode scratch starts from random weights: name a --backbone ({', '.join(NETWORKS)}), and give no "
            "--weights."
        )
    scratch_only = {name for name, option in settings.options().items() if option.modes == ("scratch",)}
    needless = scratch_only & settings.changed
    if settings.mode != "scratch" and needless:
        raise InputError(f"{flag_of(min(needless))} goes with --mode scratch. Add that, or leave it out.")
    _check_training(settings)
    if settings.backbone:
        return settings
    described = backbone_only & settings.changed
    is_new = not settings.model and (described or not model_path(None).exists())
    needless = described & {"weights", "classes"} if is_new else described
    if needless:
        raise InputError(f"{flag_of(min(needless))} goes with --backbone. Name the architecture too.")
    if is_new and settings.unlabelled:
        raise InputError("--unlabelled keeps a classifier's own classes. Name one with --backbone or --model.")
    return settings.model_copy(update={"backbone": DEFAULT_BACKBONE}) if is_new else settings


def _check_training(settings: FinetuneSettings) -> None:
    """Refuse flags that contradict each other, whatever the images and the network are."""
    if settings.members > 1 and settings.mode in ("heads", "branch"):
        raise InputError("--members needs --mode joint or scratch: frozen members would all have the same backbone.")
    is_joint = settings.mode == "joint" or (settings.mode == "auto" and settings.members > 1)
    if settings.precision == "int8" and (is_joint or settings.mode in ("branch", "scratch")):
        raise InputError(
            "A backbone can't train in int8. Leave out --precision, and then run `rlle calibrate --precision int8`."
        )
    if is_joint and settings.method == "sub-ensemble":
        raise InputError("--method sub-ensemble needs a frozen backbone. Use --mode heads or scratch.")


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
        key = str(_scalar(key_node, place)).strip().lstrip("-").replace("-", "_").lower()
        if key in values:
            raise InputError(f"{place}: '{key}' is set twice. Keep one; a list is written [a, b].")
        is_list = isinstance(node, yaml.SequenceNode)
        values[key] = [_scalar(entry, place) for entry in node.value] if is_list else _scalar(node, place)
        values[key] = _as_choice(key, values[key])
        FinetuneSettings.checked({key: values[key]}, origin=place)
    return values


def _scalar(node: yaml.Node, place: str) -> str | None:
    if not isinstance(node, yaml.ScalarNode):
        raise InputError(f"{place}: settings don't nest. Give a value or a list of values.")
    return None if not node.style and node.value in _NULLS else str(node.value)


def _as_choice(key: str, value: object) -> object:
    """Take `HEADS` for the choice `heads`. Paths and names keep their case."""
    field = FinetuneSettings.model_fields.get(key)
    if field is None or not isinstance(value, str):
        return value
    return next((choice for choice in _choices(field.annotation) if choice.lower() == value.lower()), value)


def _choices(annotation: object) -> list[str]:
    if get_origin(annotation) is Literal:
        return [str(choice) for choice in get_args(annotation)]
    return [choice for part in get_args(annotation) for choice in _choices(part)]
