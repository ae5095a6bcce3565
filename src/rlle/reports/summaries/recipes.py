"""The list that `rlle run` prints when it is given no recipe."""

from collections.abc import Mapping

from rich.console import Group, RenderableType
from rich.text import Text

from rlle.reports.summaries.layout import facts_grid


def recipe_list(experiments: Mapping[str, str], everyday: Mapping[str, str]) -> RenderableType:
    return Group(
        Text("Experiments, for `rlle run NAME`, or `rlle run NAME --preset reduced` on a CPU:"),
        facts_grid((f"  {name}", text) for name, text in experiments.items()),
        Text("\nSettings for one model, for `rlle finetune --recipe NAME --data FOLDER`:"),
        facts_grid((f"  {name}", text) for name, text in everyday.items()),
    )
