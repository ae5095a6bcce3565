"""An experiment as YAML: its schema, its presets, and overrides. docs/experiments.md has the format."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Self

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from rlle.errors import InputError, did_you_mean, listing
from rlle.finetuning.recipes import EVERYDAY, EXPERIMENTS, parse_yaml, shipped
from rlle.settings import FinetuneSettings
from rlle.settings.fields import Count, PathLike, Trait

FULL = "full"

# JSON whose keys depend on the recipe.
Document = dict[str, Any]


class RecipeSection(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


def _as_finetune_settings(values: object) -> object:
    if not isinstance(values, Mapping):
        return values
    named = {str(key).replace("-", "_"): value for key, value in values.items()}
    if taken := sorted(named.keys() & FinetuneSettings.names_with(Trait.SET_BY_RUN)):
        raise ValueError(f"the run itself sets '{taken[0]}'")
    try:
        return FinetuneSettings.checked(named, origin="as a setting of finetune").model_dump(exclude_unset=True)
    except InputError as error:
        raise ValueError(str(error).rstrip(".")) from None


Finetuning = Annotated[dict[str, Any], BeforeValidator(_as_finetune_settings)]


def repulsion_of(*settings: Mapping[str, Any]) -> list[str]:
    return [name for each in settings for name in each.get("repulsion", ())]


class Data(RecipeSection):
    """One named set of images."""

    source: str | None = None
    local: str | None = None
    """Where it lies under --data. That is used in place of `source`."""
    join: tuple[str, ...] = ()
    between: str | None = None
    """Decode images midway between pairs of this set's, with a VAE that has learnt `learnt_from`."""
    learnt_from: str | None = None
    repeats: Count = 1
    """How often each decoded image appears, each time with another of its votes as its label."""
    limit: Count | None = None
    skip: Annotated[int, Field(ge=0)] = 0
    """`limit` takes from one fixed shuffle of a source, after this many."""
    stand_in_for: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, value: object) -> object:
        return {"source": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _has_one_origin(self) -> Self:
        if sum(map(bool, (self.source or self.local, self.join, self.between))) != 1:
            raise ValueError("give one of source, join and between")
        if self.between and not (self.learnt_from and self.limit):
            raise ValueError("between needs learnt_from and limit")
        return self

    @property
    def needs(self) -> list[str]:
        return [name for name in (*self.join, self.between, self.learnt_from) if name]


class Claim(RecipeSection):
    """Holds in a table if the mean of `metric` falls along `order`: rows' names, or numbers."""

    text: str
    metric: str
    order: Annotated[tuple[float | str, ...], Field(min_length=2)]
    by: float = 0.0
    """The least gap. A negative one allows a tie."""
    removes: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The share of the lower row's error, one minus its metric, that the gap must exceed as well."""
    tables: tuple[str, ...] = ()
    """The tables in which the source makes the claim. Empty for all."""

    def holds_for(self, values: Sequence[float]) -> bool:
        return all(higher - lower > self.by + self.removes * (1 - lower) for higher, lower in pairwise(values))

    @model_validator(mode="after")
    def _names_a_row(self) -> Self:
        if not any(isinstance(each, str) for each in self.order):
            raise ValueError("order should name a row")
        return self


class Published(RecipeSection):
    """A table of the source, as it prints its figures."""

    columns: tuple[str, ...]
    rows: dict[str, tuple[float | None, ...]]


class Recipe(RecipeSection):
    """What every protocol's recipe has."""

    title: str
    source: str = ""
    protocol: str
    seeds: Count = 1
    data: dict[str, Data] = {}
    published: dict[str, Published] = {}
    claims: tuple[Claim, ...] = ()
    notes: tuple[str, ...] = ()

    def data_in_use(self) -> list[str]:
        """Name the sets that the protocol reads."""
        return []


def find_experiment(name: PathLike) -> Path:
    known, text = shipped(EXPERIMENTS), str(name)
    if Path(name).is_file():
        return Path(name)
    if text in shipped(EVERYDAY):
        raise InputError(f"{text} holds settings for one model. Use `rlle finetune --recipe {text} --data FOLDER`.")
    if text not in known:
        raise InputError(
            f"'{text}' is no recipe and no file.{did_you_mean(text, known, 1) or ' `rlle run` lists them.'}"
        )
    return known[text]


def read_experiment(path: Path, preset: str = FULL, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """Return the recipe's values, with the preset and then each KEY=VALUE applied."""
    values = parse_yaml(path, lambda text: yaml.load(text, _Loader))
    if not isinstance(values, dict) or "protocol" not in values:
        raise InputError(f"{path} names no protocol. If it holds settings for one model, use `rlle finetune --recipe`.")
    presets = values.pop("presets", None) or {}
    if not isinstance(presets, dict) or not all(isinstance(each, dict) for each in presets.values()):
        raise InputError(f"{path}: presets should map each name to the values that it changes.")
    if preset != FULL and preset not in presets:
        raise InputError(f"{path.stem} has no preset '{preset}'. It has {listing(map(str, [FULL, *presets]))}.")
    values = _merged(values, presets.get(preset, {}))
    for override in overrides:
        values = _merged(values, _as_change(override, values))
    return dict(values)


def as_yaml(values: Mapping[str, Any]) -> str:
    return yaml.safe_dump(dict(values), sort_keys=False, default_flow_style=None, width=120, allow_unicode=True)


def checked(schema: type[Recipe], values: Mapping[str, Any], origin: str) -> Any:
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
        key, reason = ".".join(map(str, problem["loc"])), problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "extra_forbidden":
            hint = did_you_mean(key, schema.model_fields, 1) or " See them all with --show."
            raise InputError(f"{origin}: '{key}' is not a key.{hint}") from None
        ending = "" if reason.endswith("?") else "."
        raise InputError(f"{origin}: {key}{': ' if key else ''}{reason[0].lower()}{reason[1:]}{ending}") from None


class _Loader(yaml.SafeLoader):
    """Refuses a key that is set twice, where YAML would keep the last in silence."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"'{key.value}' is set twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def _merged(values: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Apply a merge patch (RFC 7396): mappings merge key by key, null removes a key, and anything else replaces.

    OmegaConf would keep a null, expand `${...}` in paths, and take a mistyped key in `--set` for a new one.
    """
    merged = dict(values)
    for key, change in changes.items():
        if change is None:
            merged.pop(key, None)
        elif isinstance(change, dict):
            merged[key] = _merged(merged[key] if isinstance(merged.get(key), dict) else {}, change)
        else:
            merged[key] = change
    return merged


def _as_change(override: str, values: Mapping[str, Any]) -> dict[str, Any]:
    key, equals, text = override.partition("=")
    if not equals or not key.strip():
        raise InputError(f"--set can't be '{override}'. Write KEY=VALUE, such as seeds=2; --show lists the keys.")
    try:
        change: Any = yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise InputError(f"In --set {override}, the value is not valid YAML. Quote it.") from error
    names, place = key.strip().split("."), values
    if names[0] == "data" and len(names) == 2 and not isinstance(change, dict | None):
        change = text  # A folder called 2024 is no number.
    for depth, name in enumerate(names):
        if name not in place and name.replace("-", "_") in place:
            name = names[depth] = name.replace("-", "_")
        # The schema catches an unknown last key, except where any name will do.
        is_last = depth == len(names) - 1
        if name not in place and (not is_last or change is None or (depth == 1 and names[0] == "data")):
            hint = did_you_mean(name, map(str, place), 1) or f" There are {listing(map(str, place), 10)}."
            raise InputError(f"In --set {override}, there is no '{name}'.{hint}")
        place = {} if is_last else place[name]
        if not isinstance(place, dict):
            raise InputError(f"In --set {override}, '{name}' is one value. Set it whole.")
    for name in reversed(names):
        change = {name: change}
    return dict(change)


def list_experiments() -> dict[str, str]:
    recipes = {name: read_experiment(path) for name, path in shipped(EXPERIMENTS).items()}
    return {name: f"{values['title']}. {values['source']}" for name, values in recipes.items()}


def list_everyday() -> dict[str, str]:
    """Each recipe's first line is a comment that describes it."""
    return {name: path.read_text("utf-8").partition("\n")[0].lstrip("# ") for name, path in shipped(EVERYDAY).items()}
