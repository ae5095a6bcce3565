"""The one rule for what a command may replace. Lessons are people's answers, which no rerun brings back."""

from collections.abc import Callable, Mapping
from pathlib import Path

from rlle.checkpoints.metadata import read_metadata
from rlle.checkpoints.storage import load_checkpoint
from rlle.checkpoints.table import ImageTable, Role, Row
from rlle.data.labels import EXAMPLE
from rlle.errors import InputError, NewerFormatError
from rlle.runtime.events import log

# Each image's label, or `EXAMPLE`, by its digest.
Answers = Mapping[bytes, str | None]


def check_replacement(output: Path, kept: Callable[[], Answers] = dict, *, is_named: bool) -> None:
    """Refuse to replace a model with lessons that the new one lacks. If the user named the output, count them.

    `kept` gives what the new model will have. It is called only if the file holds lessons.
    """
    try:
        lessons = _lessons_in(output)
    except InputError as error:
        if is_named:
            return
        raise InputError(f"{error} It may hold lessons, so to replace it, name it with -o.") from error
    if not lessons:
        return
    answers = kept()
    lost = sum(not _is_kept(row, answers) for row in lessons)
    if not lost:
        return
    finding = f"{output} was taught {lost:,} image{'s' * (lost > 1)} that the new model lacks"
    if not is_named:
        raise InputError(
            f"{finding}. To keep them, run `rlle finetune --model {output}`, with --backbone for another network. To "
            f"save elsewhere, or to replace it all the same, name the file with -o."
        )
    log.warning("%s. They remain only in %s.bak.", finding, output)


def answers_in(table: ImageTable | None) -> Answers:
    return {row.digest: _answer(row) for row in table or () if row.role != Role.REPULSION}


def _is_kept(lesson: Row, answers: Answers) -> bool:
    """A network that keeps its predictions was only told that the image is known, so any label agrees."""
    if lesson.digest not in answers:
        return False
    answer = answers[lesson.digest]
    return answer == _answer(lesson) or (_answer(lesson) is None and answer != EXAMPLE)


def _answer(row: Row) -> str | None:
    return EXAMPLE if row.role == Role.UNKNOWN else row.label


def _lessons_in(path: Path) -> list[Row]:
    if not path.is_file():
        return []
    try:
        metadata = read_metadata(path)
    except NewerFormatError:
        raise
    except InputError:  # The output may be any file.
        return []
    record = metadata.training
    if not record:
        return []
    was_taught = any(step.command == "teach" for step in metadata.history)
    if not (was_taught or record.taught or record.corrected or (record.unknown and not metadata.history)):
        return []
    return [row for row in load_checkpoint(path).table or () if row.is_a_lesson]
