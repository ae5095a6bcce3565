"""`evaluate --rows`: the row of `score` for every image, with its set and its given label."""

import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from rlle.data.items import Item
from rlle.data.names import canonical
from rlle.inference.rows import Score, scored_rows
from rlle.inference.scorer import ScoredImages
from rlle.reports import schema
from rlle.reports.formats import Layout, csv_writer, jsonl_writer
from rlle.runtime.files import atomic_write

TEST_SET = "in_distribution"
AMBIGUOUS_SET = "ambiguous"


@dataclass(frozen=True, kw_only=True)
class EvaluatedRow(Score):
    set: str = ""
    given_label: str | None = None


@dataclass(frozen=True)
class RowSet:
    name: str
    listed: Sequence[Item]
    """Every image of the source, readable or not."""
    scored: ScoredImages


def write_rows(
    path: Path, sets: Iterable[RowSet], classes: Sequence[str], unreadable: Iterable[schema.Unreadable]
) -> None:
    """Write CSV if the name ends in .csv, else JSON Lines.

    Args:
        path: The file.
        sets: The images, in the order of their rows.
        classes: The model's classes.
        unreadable: Why images were left out. Each gets a row with its error.
    """
    errors = {each["path"]: each["error"] for each in unreadable}
    writer = csv_writer if path.suffix.lower() == ".csv" else jsonl_writer
    with atomic_write(path) as file:
        text = io.TextIOWrapper(file, "utf-8", "surrogateescape", newline="")
        try:
            write = writer(text, Layout(classes, row=EvaluatedRow))
            for each in sets:
                for row in _rows(each, classes, errors):
                    write(row)
        finally:
            text.detach()


def _rows(images: RowSet, classes: Sequence[str], errors: Mapping[str, str]) -> Iterator[EvaluatedRow]:
    scored = images.scored
    readable = set(scored.items)
    scores = scored_rows([item.path for item in scored.items], scored.prediction, scored.decisions, classes, None)
    # A given label is spelt as the model spells it, so that it equals `label` where the model is right.
    spelling = {canonical(name): name for name in classes}
    for item in images.listed:
        score = next(scores) if item in readable else Score(path=item.path, error=errors[item.path])
        given = None if item.label is None else spelling[canonical(item.label)]
        yield EvaluatedRow(**vars(score), set=images.name, given_label=given)
