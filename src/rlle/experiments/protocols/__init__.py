"""The kinds of experiment. Each is a schema for its recipes, and a function that runs one."""

from collections.abc import Callable
from typing import Any, NamedTuple

from rlle.errors import InputError
from rlle.experiments.bench import Bench, Outcome
from rlle.experiments.protocols import active, budget, compare, toy
from rlle.experiments.recipe import Recipe


class Protocol(NamedTuple):
    schema: type[Recipe]
    run: Callable[[Any, Bench], Outcome]


PROTOCOLS = {
    "compare": Protocol(compare.Comparison, compare.run),
    "active": Protocol(active.ActiveLearning, active.run),
    "budget": Protocol(budget.Budget, budget.run),
    "toy": Protocol(toy.Toy, toy.run),
}


def protocol_of(name: object) -> Protocol:
    if not isinstance(name, str) or name not in PROTOCOLS:
        raise InputError(f"There is no protocol '{name}'. Use {', '.join(PROTOCOLS)}.")
    return PROTOCOLS[name]
