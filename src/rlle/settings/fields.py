"""How a setting is declared and checked. The package's `__init__` has the settings themselves."""

import math
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import Flag, auto
from typing import Annotated, Any, Literal, Self, Union, get_args, get_origin, get_type_hints

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from rlle.errors import InputError, did_you_mean

PathLike = str | os.PathLike[str]

MOST_HEADS, MOST_MEMBERS = 1000, 100


class Trait(Flag):
    NONE = 0
    NEW_NETWORK = auto()  # It describes --backbone, so it can't go with --model.
    MAY_CHANGE = auto()  # On --resume. That is true of paths too, because a snapshot compares the content behind them.
    UNRECORDED = auto()  # It does not shape the model. Checkpoints omit it, so that equal models have equal files.
    SET_BY_RUN = auto()  # `rlle run` sets it for each cell, so an experiment may not.
    TRAINS_BACKBONE = auto()  # From scratch, it shapes the network that an experiment's methods share.


@dataclass(frozen=True)
class Option:
    """What there is to know of a setting besides its type and its default."""

    help: str
    metavar: str | None = None
    panel: str | None = None
    traits: Trait = Trait.NONE
    shown: str = ""
    """What the help says of a default that is decided at run time."""
    modes: tuple[str, ...] = ()
    methods: tuple[str, ...] = ()
    """If given, the setting has no effect in other modes or with other methods, and `finetune` says so."""


def setting(default: object, *arguments: Any, **keywords: Any) -> Any:
    """Declare a field with this default, or `...` if it is required. The other arguments are those of `Option`."""
    field: Any = Field(default)
    field.metadata.append(Option(*arguments, **keywords))
    return field


def flag_of(name: str) -> str:
    return ("-" if len(name) == 1 else "--") + name.replace("_", "-")


# The annotation of each validator's argument is the type that Python callers may pass.


def _as_text(value: PathLike) -> str:
    if not isinstance(value, str | os.PathLike):
        raise ValueError("should be a path or a name")
    return os.path.expanduser(value)  # noqa: PTH111


def _as_sources(value: PathLike | Sequence[PathLike]) -> object:
    return [value] if isinstance(value, str | os.PathLike) else value


def _as_words(value: str | Sequence[str]) -> object:
    return _as_sources(value)


def _as_channels(value: str | float | Sequence[float]) -> object:
    values = value.replace(",", " ").split() if isinstance(value, str) else value
    if isinstance(values, int | float):
        return (values,) * 3
    if isinstance(values, Sequence) and len(values) not in (1, 3):
        raise ValueError("should be one number, or three for red, green and blue")
    return tuple(values) * 3 if isinstance(values, Sequence) and len(values) == 1 else values


def _as_epochs(value: str | int | Sequence[int]) -> object:
    if isinstance(value, str):
        return [] if value.strip().lower() == "none" else value.replace(",", " ").split()
    return [value] if isinstance(value, int) else value


def _as_weight(value: float | str) -> object:
    if isinstance(value, str) and value.replace(" ", "").upper() == "1/N":
        return "1/N"
    with suppress(TypeError, ValueError):
        if 0 <= (number := float(value)) < math.inf:
            return number
    raise ValueError("should be 1/N, or a number that is greater than or equal to 0")


def _as_shard(value: str | tuple[int, int]) -> object:
    if isinstance(value, Sequence):
        parts = [str(part).strip() for part in (value.split("/") if isinstance(value, str) else value)]
        if len(parts) == 2 and all(map(str.isdecimal, parts)) and int(parts[0]) < int(parts[1]) < 2**31:
            return tuple(map(int, parts))
    raise ValueError("should be I/N with I from 0 to N - 1, such as 0/4")


Text = Annotated[str, BeforeValidator(_as_text), Field(min_length=1)]
Sources = Annotated[tuple[Text, ...], BeforeValidator(_as_sources)]
Words = Annotated[tuple[str, ...], BeforeValidator(_as_words)]
Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(gt=0, lt=1)]
BitDepth = Annotated[int, Field(ge=1, le=16)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]
HeadCount = Annotated[int, Field(ge=1, le=MOST_HEADS)]
MemberCount = Annotated[int, Field(ge=1, le=MOST_MEMBERS)]
Workers = Annotated[int, Field(ge=0, le=256)]
ImageSize = Annotated[int, Field(ge=8, le=4096)]
Means = Annotated[tuple[float, float, float], BeforeValidator(_as_channels)]
Deviations = Annotated[tuple[Positive, Positive, Positive], BeforeValidator(_as_channels)]
Weight = Annotated[float | Literal["1/N"], BeforeValidator(_as_weight)]
Epochs = Annotated[tuple[Count, ...], BeforeValidator(_as_epochs)]
Shard = Annotated[tuple[int, int], BeforeValidator(_as_shard)]
Level = Annotated[float, Field(ge=1e-4, lt=1)]  # The permutation test gives no smaller p-value.


class Settings(BaseModel):
    """Checked, immutable settings."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @classmethod
    def checked(cls, values: Mapping[str, Any], *, origin: str | None = None) -> Self:
        """Validate `values`, where None means "not given". `origin` names the file that they came from."""
        try:
            return cls(**{k: v for k, v in values.items() if v is not None or k not in cls.model_fields})
        except ValidationError as error:
            problem = error.errors()[0]
            key, prefix = str(problem["loc"][0]), f"{origin}: " if origin else ""
            if problem["type"] == "extra_forbidden":
                raise InputError(f"{prefix}'{key}' is not a setting.{did_you_mean(key, cls.model_fields, 1)}") from None
            reason = problem["msg"].removeprefix("Input ").removeprefix("Value error, ")
            name = key if origin else flag_of(key)
            raise InputError(f"{prefix}{name} can't be {problem['input']!r:.80}: {reason}.") from None

    @property
    def changed(self) -> set[str]:
        """The names of the settings that differ from their defaults. One that was only typed out does not count."""
        return {name for name, field in type(self).model_fields.items() if getattr(self, name) != field.default}

    @classmethod
    def options(cls) -> dict[str, Option]:
        fields = cls.model_fields.items()
        return {name: each for name, field in fields for each in field.metadata if isinstance(each, Option)}

    @classmethod
    def names_with(cls, trait: Trait) -> set[str]:
        return {name for name, option in cls.options().items() if trait in option.traits}

    @classmethod
    def input_type(cls, name: str) -> Any:
        """Return the type that a caller passes for a setting, before it is validated."""
        kind, metadata = cls.model_fields[name].annotation, cls.model_fields[name].metadata
        if type(None) in get_args(kind):
            kind = Union[get_args(kind)[:-1]]  # type: ignore[assignment]  # noqa: UP007
        if get_origin(kind) is Annotated:
            kind, *metadata = get_args(kind)
        validators = [each.func for each in metadata if isinstance(each, BeforeValidator)]
        if validators:
            return get_type_hints(validators[0])["value"]
        return Sequence[int] if get_origin(kind) is tuple else kind
