"""The result for one image: a row of `rlle score`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

    from rlle.core.prediction import Prediction
    from rlle.core.verdicts import Decisions, Verdict


@dataclass(frozen=True, kw_only=True)
class Score:
    """One image's row. With an `error`, every other field but `path` is None."""

    path: str
    label: str | None = None
    confidence: float | None = None
    total: float | None = None
    aleatoric: float | None = None
    epistemic: float | None = None
    novelty: float | None = None
    p_value: float | None = None
    label_set: list[str] | None = None
    verdict: "Verdict | None" = None
    error: str | None = None
    top_k: dict[str, float] | None = None
    """The most probable classes with their probabilities, best first; None unless asked for."""

    def to_dict(self, *, top_k: bool = False) -> dict[str, Any]:
        """Return the row as the command line prints it; with `top_k`, always with that field.

        Args:
            top_k: Whether to include that field even if it is None.
        """
        row = dict(vars(self))
        ranked = row.pop("top_k")
        if top_k or ranked is not None:
            row["top_k"] = ranked and [{"label": name, "probability": share} for name, share in ranked.items()]
        return row


@dataclass(frozen=True, kw_only=True)
class LabelIssue(Score):
    """A row of `rlle review --labels`. Its label and confidence are predicted from the other images."""

    given_label: str


def scored_rows(
    paths: Sequence[str], prediction: "Prediction", decisions: "Decisions", classes: Sequence[str], top_k: int | None
) -> Iterator[Score]:
    """Turn a batch of tensors into rows."""
    sets, shown = decisions.label_sets, top_k or 1
    log_probs, ranking = decisions.log_probs.sort(dim=1, descending=True, stable=True)
    probabilities, ranks = log_probs[:, :shown].exp().clamp_max(1).tolist(), ranking[:, :shown].tolist()
    label_sets = None if sets is None else _label_sets(sets.gather(1, ranking), ranking, classes)
    scores = {name: values.tolist() for name, values in prediction.scores.items()}
    p_values = None if decisions.p_values is None else decisions.p_values.tolist()
    for row, path in enumerate(paths):
        names = [classes[index] for index in ranks[row]]
        yield Score(
            path=path,
            label=names[0],
            confidence=probabilities[row][0],
            **{name: values[row] for name, values in scores.items()},
            p_value=None if p_values is None else p_values[row],
            label_set=None if label_sets is None else label_sets[row],
            verdict=None if decisions.verdicts is None else decisions.verdicts[row],
            top_k=dict(zip(names, probabilities[row], strict=True)) if top_k else None,
        )


def _label_sets(in_set: "Tensor", ranking: "Tensor", classes: Sequence[str]) -> list[list[str]]:
    """Name each image's classes, best first. Both tensors are [images, classes], in that order."""
    names = (classes[index] for index in ranking[in_set].tolist())
    return [list(islice(names, size)) for size in in_set.sum(1).tolist()]
