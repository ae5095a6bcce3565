"""How `finetune` fills the table of images: it reads each source, and decides which images calibrate."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from rlle.checkpoints.checkpoint import Checkpoint
from rlle.checkpoints.table import CALIBRATES, TRAINS, AddedBy, ImageTable, Role, Row, group_apart
from rlle.data.groups import groups_where_named
from rlle.data.items import Item
from rlle.data.labels import class_counts
from rlle.data.names import canonical
from rlle.data.reading import Images
from rlle.data.repulsion import Sampler, SamplerInputs, original_of
from rlle.errors import InputError, listing
from rlle.finetuning.data_checks import warn_of_thin_classes, without_contradictions
from rlle.finetuning.grouping import find_groups
from rlle.finetuning.plan import Plan
from rlle.finetuning.roles import cross_fitted, one_row_each, with_holdout, without_strays
from rlle.finetuning.rows import rows_for
from rlle.finetuning.sources import TrainingSources
from rlle.finetuning.start import keep_classes
from rlle.finetuning.task import Task
from rlle.models.ensemble import Classifier
from rlle.runtime.events import log
from rlle.settings import Mode

# rlle generates one repulsion image for this many training images.
_IMAGES_PER_GENERATED: dict[Mode, int] = {"heads": 8, "branch": 2, "joint": 2, "scratch": 8}
_FEW_SHARED = 0.3

# Takes images and a title for the progress bar. It gives their features too, unless the backbone is still random.
Read = Callable[[Sequence[Item], str], Images]


def fill_table(
    plan: Plan,
    start: Checkpoint,
    task: Task,
    training: Images,
    sources: TrainingSources,
    read: Read,
    read_repulsion: Read,
) -> ImageTable:
    """Read the other sources, and give every image its group and its role. `training` has been read."""
    classifier = start.classifier
    items = task.items
    earlier = start.table or ImageTable()
    samplers = [opened() for opened in sources.repulsion] if plan.method == "fs-rlle" else []

    examples = training.where([False] * len(training))
    if items.examples:
        examples = (
            read(items.examples, "Examples of unknowns").require_any("the examples of unknowns").without_repeats()
        )
        training = _without_copies(training, examples.digests, items.name, "an --unknown")
    if not items.exact:
        training = without_contradictions(training)
    lost = []
    if plan.kind.learns_labels:
        lost = _drop_unreadable_classes(classifier, items.training, training, items.name)
        warn_of_thin_classes(class_counts(training.items))
    given = _calibration_images(task, read, lost, training, examples)

    groups = _groups(plan, task, classifier, training, given, examples)

    def rows_of(images: Images, role: Role, added_by: AddedBy = AddedBy.FINETUNE) -> list[Row]:
        rows = (_grouped(row, groups[row.digest], earlier) for row in rows_for(images, role, added_by))
        return list(map(task.past.remembering, rows) if task.past else rows)

    samples = rows_of(training, Role.TRAINING)
    held_out = _as_calibration(rows_of(given, Role.HELD_OUT, AddedBy.CALIBRATE), samples, plan, task)
    if plan.guards_data:
        samples = without_strays(samples, classifier.classes if plan.kind.learns_labels else ())
        held_out = without_strays(held_out, (), trusted=[row for row in samples if row.role != Role.STRAY])
    samples = _with_own_split(samples, held_out, plan, task, classifier.classes, earlier)

    table = ImageTable([*one_row_each(samples), *held_out, *rows_of(examples, Role.UNKNOWN)])
    table = _with_earlier_images(table, earlier)
    _check_calibration(table, held_out, plan, task)
    inputs = SamplerInputs(
        training=[row.as_item() for row in table.training_samples if row.item not in task.lost],
        side=max(classifier.preprocessing.size),
        limit=plan.repulsion_images,
        seed=plan.seed,
        images_per_made=_IMAGES_PER_GENERATED[plan.mode],
        read_again=plan.mode != "heads",
    )
    return with_repulsion(table, samplers, inputs, read_repulsion)


def _calibration_images(
    task: Task, read: Read, lost_classes: Sequence[str], training: Images, examples: Images
) -> Images:
    name = task.items.calibration_name
    wanted = [item for item in task.items.calibration if canonical(item.label or "") not in lost_classes]
    if not wanted:
        return training.where([False] * len(training))
    given = without_contradictions(read(wanted, "Calibration images").require_any(name)).without_repeats()
    given = _without_copies(given, training.digests, name, "a training")
    return _without_copies(given, examples.digests, name, "an --unknown")


def _groups(
    plan: Plan, task: Task, classifier: Classifier, training: Images, given: Images, examples: Images
) -> dict[bytes, bytes]:
    """Return each image's group. Those that the model had by a rule, or from `calibrate`, stay as they were."""
    past = task.past
    inherited = given if past and past.gives_calibration else given.where([False] * len(given))
    given = given.where([not len(inherited)] * len(given))
    groups = find_groups(training, given, classifier, plan.named_groups or None, inspects=plan.needs_bank)
    for images in (inherited, examples):
        named = zip(images.digests, groups_where_named(images.items, plan.groups), strict=True)
        groups |= {digest: group or digest for digest, group in named}
    if past and past.groups == plan.groups:
        lasting = groups if past.groups else [*inherited.digests, *examples.digests]
        groups |= {digest: row.group for digest in lasting if (row := past.table.get(digest))}
    return groups


def _as_calibration(held_out: list[Row], samples: Sequence[Row], plan: Plan, task: Task) -> list[Row]:
    past = task.past
    if past and past.gives_calibration:
        labels_only = {row.digest for row in past.table if row.labels_only}
        return [replace(row, labels_only=row.digest in labels_only) for row in held_out]
    name = task.items.calibration_name
    return _apart_from_training(held_out, samples, name, groups_are_named=bool(plan.groups)) if held_out else []


def _with_own_split(
    samples: list[Row], held_out: Sequence[Row], plan: Plan, task: Task, classes: Sequence[str], earlier: ImageTable
) -> list[Row]:
    """Let training images calibrate, out of fold or held out, wherever the `held_out` images leave that to them."""
    sampled = {row.label for row in samples if row.added_by != AddedBy.TEACH}
    past = task.past
    covered = {row.label for row in samples}
    if past and past.gives_calibration:  # They know nothing of a class that came later.
        covered &= set(map(canonical, past.model.classifier.classes))
        calibrated_itself = {row.label for row in past.table.having(*TRAINS, Role.HELD_OUT) if row.sets_threshold}
        covered -= calibrated_itself - {row.label for row in held_out}
    # The user's own network has seen its training images, unless an earlier run knew better.
    may_calibrate = not task.is_trained or bool(past and any(row.labels_only for row in past.table))
    lacks_labels = not any(row.label for row in held_out) and may_calibrate and bool(task.classes)

    def takes_part(row: Row) -> bool:
        is_hand_picked = row.added_by == AddedBy.TEACH and (row.label in sampled or row.label is None)
        is_needed = not held_out or lacks_labels or (row.label is not None and row.label not in covered)
        return row.role != Role.STRAY and is_needed and not is_hand_picked

    split = [row for row in samples if takes_part(row)]
    if not split:
        return samples
    split = (
        cross_fitted(split, classes)
        if plan.out_of_fold
        else with_holdout(split, classes, plan.holdout, plan.seed, earlier)
    )
    roles = {row.digest: row.role for row in split if row.role in CALIBRATES}
    return [
        replace(row, role=roles[row.digest], labels_only=bool(held_out) and row.label in covered)
        if row.digest in roles
        else row
        for row in samples
    ]


def with_repulsion(table: ImageTable, samplers: Sequence[Sampler], inputs: SamplerInputs, read: Read) -> ImageTable:
    held_out = [row.digest for row in table.having(Role.HELD_OUT)]
    samples = {sample.name: sample.items for sample in (sampler(inputs) for sampler in samplers)}
    for name, items in samples.items():
        if not items:  # They would be made from training images, and those are gone.
            continue
        images = read(items, f"Repulsion: {name}").require_any(name)
        images = _without_copies(images, held_out, name, "a calibration")
        # Their own classes mean nothing to the model. One that is made from a training image is forgotten with it.
        rows = zip(rows_for(images, Role.REPULSION), map(original_of, images.items), strict=True)
        repelling = (replace(row, label=None, path="", group=original or row.group) for row, original in rows)
        table = table.with_repulsion(name, repelling)
    return table


def _drop_unreadable_classes(classifier: Classifier, items: Sequence[Item], read: Images, name: str) -> list[str]:
    lost = sorted(class_counts(items).keys() - class_counts(read.items).keys())
    if lost:
        left = list(class_counts(read.items))
        if len(left) == 1:
            raise InputError(
                f"Of what can be read, {name} has only one class, {left[0]}. Mend the images of {listing(lost)}, or "
                "remove them to train on one class."
            )
        keep_classes(classifier, left)
        log.warning("Leaving out the classes that have no readable image: %s.", listing(lost))
    return lost


def _grouped(row: Row, group: bytes, earlier: ImageTable) -> Row:
    """Give a row its group, and remember which of the weights that this run takes over have trained on it."""
    return replace(row, group=group, learnt_by=(earlier.get(row.digest) or row).learnt_by)


def _with_earlier_images(table: ImageTable, earlier: ImageTable) -> ImageTable:
    """Keep a bare row for each other image that those weights trained on, so that it is never taken for unseen."""
    gone = (row for row in earlier if row.learnt_by and table.get(row.digest) is None)
    return table.put(Row(digest=row.digest, role=Role.IDLE, group=row.group, learnt_by=row.learnt_by) for row in gone)


def _apart_from_training(
    held_out: list[Row], training: Sequence[Row], name: str, *, groups_are_named: bool
) -> list[Row]:
    """Groups that the user named are certain, so their images go. Those found by their looks get a warning."""
    taken = {row.group for row in training}
    apart = [row for row in held_out if row.group not in taken]
    shared = len(held_out) - len(apart)
    if groups_are_named:
        if not apart:
            raise InputError(
                f"Every image of {name} is of a group that the training images have too. Name other images."
            )
        if shared:
            log.warning("Leaving out %d images of %s, whose groups the training images have too.", shared, name)
        return apart
    if shared > _FEW_SHARED * len(held_out):
        log.warning(
            "%d of the %d images of %s look like near-copies of training images, so expect more false alarms than "
            "stated. Give other images, or leave out --val.",
            shared,
            len(held_out),
            name,
        )
    return [replace(row, group=group_apart(row.group)) for row in held_out]


def _check_calibration(table: ImageTable, held_out: Sequence[Row], plan: Plan, task: Task) -> None:
    calibrating = sum(row.sets_threshold for row in table)
    given = sum(row.sets_threshold for row in held_out)
    name = task.items.calibration_name or task.items.name
    if not calibrating and table.backbone_groups:
        raise InputError(
            f"This model's backbone has trained on the images of {name}, so they can't calibrate it. "
            "Give images that it never saw with --val."
        )
    if not calibrating:
        raise InputError(
            f"{name} has too few different {'groups' if plan.groups else 'images'} to hold any out for calibration. "
            "Add some, or use --val."
        )
    if calibrating < given:
        log.warning("Leaving out %d images of %s, whose groups the model has trained on.", given - calibrating, name)


def _without_copies(images: Images, others: Iterable[bytes], name: str, role: str) -> Images:
    taken = set(others)
    kept = images.where([digest not in taken for digest in images.digests])
    if not len(kept):
        raise InputError(f"Every image of {name} is also {role} image. Name other images.")
    if len(kept) < len(images):
        log.warning("Leaving out %d images of %s: each is also %s image.", len(images) - len(kept), name, role)
    return kept
