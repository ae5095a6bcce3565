"""How `finetune` fills the table of images: it reads each source, and decides which images calibrate."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

from rlle.checkpoints.checkpoint import Checkpoint
from rlle.checkpoints.old_formats import group_apart
from rlle.checkpoints.table import CALIBRATES, ImageTable, Repeat, Role, Row
from rlle.core.calibration import images_for_false_alarm
from rlle.data.groups import groups_where_named
from rlle.data.items import Item
from rlle.data.labels import class_counts, class_indices, without_labels
from rlle.data.names import canonical
from rlle.data.reading import Images
from rlle.data.repulsion import Sampler, SamplerInputs
from rlle.errors import InputError, listing
from rlle.finetuning.data_checks import warn_of_contradictions, warn_of_relabelling, warn_of_thin_classes
from rlle.finetuning.grouping import find_groups, given_groups
from rlle.finetuning.plan import Plan
from rlle.finetuning.rows import rows_for, strata_of
from rlle.finetuning.sources import Listed, TrainingSources, in_fixed_order
from rlle.finetuning.splits import hold_out, indispensable_groups
from rlle.finetuning.start import keep_classes
from rlle.models.ensemble import Classifier
from rlle.runtime.events import log
from rlle.settings import DEFAULT_FALSE_ALARM, Mode

# rlle generates one repulsion image for this many training images.
_IMAGES_PER_GENERATED: dict[Mode, int] = {"heads": 8, "branch": 2, "joint": 2, "scratch": 8}
_FEW_SHARED = 0.3

# Takes images and a title for the progress bar. It gives their features too, unless the backbone is still random.
Read = Callable[[Sequence[Item], str], Images]


def fill_table(
    plan: Plan, start: Checkpoint, sources: TrainingSources, items: Listed, read: Read, read_repulsion: Read
) -> ImageTable:
    """Read every source. The training images calibrate out of fold, or some are held out, or `--val` is."""
    classifier = start.classifier
    name = sources.training.name
    val = sources.calibration
    samplers = [opened() for opened in sources.repulsion] if plan.method == "fs-rlle" else []
    # These two checks come first, since a mistake in either should not cost a pass over the images.
    if val:
        class_indices(items.calibration, classifier.classes, val.name)
    named = given_groups([*items.training, *items.calibration], plan.groups, name) if plan.groups else None

    training = read(items.training, "Training images").require_any(name)
    examples = training.where([False] * len(training))
    if sources.unknown:
        examples = read(without_labels(in_fixed_order(sources.unknown)), "Examples of unknowns")
        examples = examples.require_any(sources.unknown.name).without_repeats()
        training = _without_copies(training, examples.digests, name, "an --unknown")
    lost = []
    if plan.kind.learns_labels:
        lost = _drop_unreadable_classes(classifier, items.training, training, name)
        warn_of_thin_classes(class_counts(training.items))
    warn_of_contradictions(training)
    warn_of_relabelling(training, start)

    given = training.where([False] * len(training))
    if val:
        readable_classes = [item for item in items.calibration if canonical(item.label or "") not in lost]
        given = read(readable_classes, "Calibration images").require_any(val.name).without_repeats()
        given = _without_copies(given, training.digests, val.name, "a training")
        given = _without_copies(given, examples.digests, val.name, "an --unknown")

    groups = find_groups(training, given, classifier, named)
    groups |= _groups_of_examples(examples, plan.groups)
    earlier = start.table or ImageTable()
    samples = _grouped(rows_for(training, Role.TRAINING), groups, earlier)
    held_out: list[Row] = []
    if val:
        held_out = _grouped(rows_for(given, Role.HELD_OUT), groups, earlier)
        held_out = _apart_from_training(held_out, samples, val.name, groups_are_named=bool(plan.groups))
    elif plan.out_of_fold:
        samples = cross_fitted(samples, classifier.classes)
    else:
        samples = with_holdout(samples, classifier.classes, plan.holdout, plan.seed, earlier)

    rows = [*one_row_each(samples), *held_out, *_grouped(rows_for(examples, Role.UNKNOWN), groups, earlier)]
    table = _with_earlier_images(ImageTable(rows), earlier)
    _check_calibration(table, len(held_out), plan, sources)
    inputs = SamplerInputs(
        training=[row.as_item() for row in table.training_samples],
        side=max(classifier.preprocessing.size),
        limit=plan.repulsion_images,
        seed=plan.seed,
        images_per_made=_IMAGES_PER_GENERATED[plan.mode],
        read_again=plan.mode != "heads",
    )
    return with_repulsion(table, samplers, inputs, read_repulsion)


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
        if sample.role == Role.HELD_OUT:
            continue
        if first is not sample:
            rows[sample.digest] = replace(first, repeats=(*first.repeats, Repeat(sample.label, position)))
        position += 1
    return list(rows.values())


def with_repulsion(table: ImageTable, samplers: Sequence[Sampler], inputs: SamplerInputs, read: Read) -> ImageTable:
    held_out = [row.digest for row in table.having(Role.HELD_OUT)]
    samples = {sample.name: sample.items for sample in (sampler(inputs) for sampler in samplers)}
    for name, items in samples.items():
        images = read(items, f"Repulsion: {name}").require_any(name)
        images = _without_copies(images, held_out, name, "a calibration")
        # Their own classes and paths mean nothing to the model, and the checkpoint need not reveal them.
        rows = (replace(row, label=None, path="") for row in rows_for(images, Role.REPULSION))
        table = table.with_repulsion(name, rows)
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


def _groups_of_examples(examples: Images, rule: str) -> dict[bytes, bytes]:
    named = zip(examples.digests, groups_where_named(examples.items, rule), strict=True)
    return {digest: group or digest for digest, group in named}


def _grouped(rows: Iterable[Row], groups: Mapping[bytes, bytes], earlier: ImageTable) -> list[Row]:
    """Give each row its group, and remember which of the weights that this run takes over have trained on it."""
    grouped = []
    for row in rows:
        before = earlier.get(row.digest) or row
        grouped.append(replace(row, group=groups[row.digest], learnt_by=before.learnt_by))
    return grouped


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


def _check_calibration(table: ImageTable, given: int, plan: Plan, sources: TrainingSources) -> None:
    """`given` counts the images of `--val` that were offered to the table."""
    calibrating = len(table.having(*CALIBRATES))
    name = (sources.calibration or sources.training).name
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
