"""Requirements on the numbers in a report, such as `in_distribution.accuracy>=0.9`."""

import math
import operator
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from decimal import Decimal
from itertools import islice
from typing import Any

from rlle.data.names import canonical
from rlle.errors import InputError, did_you_mean, listing
from rlle.reports.schema import GateResult

_OPERATORS = {
    ">=": operator.ge,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
    ">": operator.gt,
    "<": operator.lt,
}
_LOOKALIKES = str.maketrans({"≥": ">=", "≤": "<=", "\N{MINUS SIGN}": "-"})
_NUMBER = r"([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*(%?)"
_OTHER_KEY = r"\.?([a-z_]+\.[^<>=]+|novelty_threshold)"
_EXPRESSION = re.compile(rf"([^<>]*?[^<>=!\s])\s*([<>=!]=|[<>])\s*(?:{_NUMBER}|{_OTHER_KEY})")
_MOST_HINTS = 10_000
_CLASS_BY_CLASS = ("confusion", "passed", "passed_high")
_MOST_HINTED_CLASSES = 30
_EXAMPLE = "'in_distribution.accuracy>=0.9'"


@dataclass(frozen=True)
class Gate:
    expression: str
    key: str
    comparison: str
    limit: float | str
    """A number, or the key of another figure."""

    def require_keys(self, report: Mapping[str, object]) -> None:
        """Refuse a key that the report, or its outline, lacks."""
        for key in (self.key, self.limit):
            if isinstance(key, str):
                self._value_in(report, key)

    def check(self, report: Mapping[str, object]) -> GateResult:
        value = self._number_in(report, self.key)
        limit = self._number_in(report, self.limit) if isinstance(self.limit, str) else self.limit
        passed = _OPERATORS[self.comparison](value, limit)
        return {"expression": self.expression, "value": value, "limit": limit, "passed": passed}

    def _value_in(self, report: Mapping[str, object], key: str, *, null_sections: bool = False) -> Any:
        """Return what the key names. With `null_sections`, every key of a section that is null is null too."""
        for value in _values_at(report, key, null_sections):
            if isinstance(parts := _by_name(value), dict):
                raise self._refusal(f"{key} is not a number. It holds {listing(parts, 8)}.")
            return value
        raise self._refusal(f"the report has no {key}.{_hint(key, [*islice(_keys(report), _MOST_HINTS)])}")

    def _number_in(self, report: Mapping[str, object], key: str) -> float:
        value = self._value_in(report, key, null_sections=True)
        if value is None:
            raise self._refusal(f"{key} is null. It needs labels, images that it applies to, and a calibrated model.")
        if isinstance(value, bool) or not isinstance(value, int | float):
            raise self._refusal(f"{key} is not a number.")
        return value

    def _refusal(self, reason: str) -> InputError:
        return InputError(f"Can't check --require '{self.expression}': {reason}")


def parse_gates(expressions: str | Iterable[str]) -> list[Gate]:
    return [_parse(text.strip()) for text in ([expressions] if isinstance(expressions, str) else expressions)]


def _parse(expression: str) -> Gate:
    match = _EXPRESSION.fullmatch(expression.translate(_LOOKALIKES))
    if not match or not math.isfinite(float(match[3] or 0)):
        raise InputError(
            f"--require can't be '{expression}'. Write a key, one of {' '.join(_OPERATORS)} and a number or another "
            f"key, in quotes so that the shell leaves it alone: {_EXAMPLE}."
        )
    key, comparison, number, percent, other_key = match.groups()
    if other_key:
        return Gate(expression, key.removeprefix("."), comparison, other_key)
    # Dividing floats would put 57% just below 0.57.
    return Gate(expression, key.removeprefix("."), comparison, float(Decimal(number) / (100 if percent else 1)))


def _values_at(section: Any, key: str, null_sections: bool) -> Iterator[Any]:
    """Try every name that starts the key, since that of a class or an OOD set may hold dots."""
    section = _by_name(section)
    if section is None and null_sections:
        yield None
    elif isinstance(section, Mapping):
        for name, value in section.items():
            if canonical(key) == canonical(name):
                yield value
            elif canonical(key).startswith(start := f"{canonical(name)}."):
                yield from _values_at(value, canonical(key).removeprefix(start), null_sections)
        if isinstance(section, Counter):  # A row of a large confusion matrix leaves out its zeros.
            yield 0
        elif isinstance(section, defaultdict) and section.default_factory:  # So does a long row of `passed`.
            yield section.default_factory()


def _by_name(section: Any) -> Any:
    """Operating points go by their target, as in `operating_points.max_error.0.02.ok_share`."""
    if isinstance(section, list) and section and all(isinstance(each, dict) and "target" in each for each in section):
        return {str(point["target"]): point for point in section}
    return section


def _keys(document: Mapping[str, object], prefix: str = "") -> Iterator[str]:
    for name, value in document.items():
        yield prefix + name
        parts = _by_name(value)
        if isinstance(parts, dict) and (name not in _CLASS_BY_CLASS or len(parts) <= _MOST_HINTED_CLASSES):
            yield from _keys(parts, f"{prefix}{name}.")


def _hint(key: str, known: Iterable[str]) -> str:
    ending = [name for name in known if name.endswith(f".{key}")]
    return f" Did you mean {ending[0]}?" if ending else did_you_mean(key, known, 1)
