"""Which images train, which calibrate, and which are set aside."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch

from rlle.checkpoints.table import TRAINS, ImageTable, Repeat, Role, Row
from rlle.core.calibration import images_for_false_alarm
from rlle.core.strays import find_strays
from rlle.errors import listing
from rlle.finetuning.rows import features_of, group_numbers, strata_of
from rlle.finetuning.splits import hold_out, indispensable_groups
from rlle.runtime.events import log
from rlle.settings import DEFAULT_FALSE_ALARM


def cross_fitted(samples: Sequence[Row], classes: Sequence[str]) -> list[Row]:
    """Let every image calibrate out of fold, unless its class can't do without its group."""
    needed = indispensable_groups([row.group for row in samples], strata_of(samples, classes))
    return [row if row.group in needed else replace(row, role=Role.CROSS_FITTED) for row in samples]


def with_holdout(
    samples: Sequence[Row], classes: Sequence[str], shares: tuple[float, float], seed: int, earlier: ImageTable
) -> list[Row]:
    """Hold out the first of `shares`, or up to the second where the default false-alarm rate needs more images."""
    usual, largest = shares
    enough = (images_for_false_alarm(DEFAULT_FALSE_ALARM) + 1) / len(samples)
    share = max(usual, min(enough, largest))
    barred = earlier.backbone_groups | ImageTable(one_row_each(samples)).backbone_groups
    held = hold_out([row.group for row in samples], strata_of(samples, classes), share, seed, barred)
    return [replace(row, role=Role.HELD_OUT) if is_held else row for row, is_held in zip(samples, held, strict=True)]


def one_row_each(samples: Iterable[Row]) -> list[Row]:
    """Make the further listings of a training image repeats of its first."""
    rows: dict[bytes, Row] = {}
    position = 0
    for sample in samples:
        first = rows.setdefault(sample.digest, sample)
        if sample.role not in TRAINS:
            continue
        if first is not sample:
            rows[sample.digest] = replace(first, repeats=(*first.repeats, Repeat(sample.label, position)))
        position += 1
    return list(rows.values())


def without_strays(rows: Sequence[Row], classes: Sequence[str], trusted: Sequence[Row] = ()) -> list[Row]:
    """Return the rows, with those that lie far from all the rest as strays. A person has vouched for a lesson.

    Args:
        rows: Those without features stay as they are.
        classes: Each is judged by itself. With none, the rows are judged together.
        trusted: Images that are known to be ordinary.
    """
    distinct = {row.digest: row for row in sorted(rows, key=lambda row: row.digest) if row.features is not None}
    judged = [row for row in distinct.values() if not row.is_a_lesson]
    if not judged:
        return list(rows)
    assert judged[0].features is not None
    width = len(judged[0].features)
    vouched = [row for row in (*distinct.values(), *trusted) if row.features is not None]
    vouched = [row for row in vouched if row.is_a_lesson or row.digest not in distinct]
    labels = torch.tensor(strata_of(judged, classes) if classes else [0] * len(judged))
    marks = find_strays(features_of(judged, width), labels, group_numbers(judged), features_of(vouched, width))
    strays = {row.digest for row, is_stray in zip(judged, marks.tolist(), strict=True) if is_stray}
    return [replace(row, role=Role.STRAY) if row.digest in strays else row for row in rows]


def note_strays(paths: Sequence[str]) -> None:
    if paths:
        log.info(
            "Set aside %d image%s far from all the rest: %s. `rlle review --labels` shows them, and teaching one "
            "brings it back.",
            len(paths),
            "s that lie" if len(paths) > 1 else " that lies",
            listing(paths, 5),
        )
