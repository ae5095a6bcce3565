"""Slips in labels: values that mean "no label", and several spellings of one class."""

import re
import unicodedata
from collections import Counter, defaultdict
from dataclasses import replace

from rlle.data.items import Item
from rlle.data.labels import class_counts, without_labels
from rlle.data.names import canonical
from rlle.data.sources.resolve.splits import is_filler
from rlle.errors import InputError, listing
from rlle.runtime.events import log

# What spreadsheets, data frames and databases write for a missing value.
MISSING_LABEL = re.compile(r"#[A-Z/0]+[!?]|#?n/?a|<na>|nan|null|\\n|unlabell?ed|-1(\.0)?|[-?]", re.IGNORECASE)
# As a labelling tool's JSON or a data frame writes it.
LIST_OF_SEVERAL = re.compile(r"""^(\{.*)?\[\s*("[^"]*"|'[^']*'|\d+)\s*,""")
# Hugging Face's CIFAR-100 has the first spelling, and so do models that learnt from it.
_ALIASES = {"cra": "crab", "crab": "cra"}


def without_slips(items: list[Item], known: set[str], source: str, as_written: str) -> list[Item]:
    """Mend the labels, with a warning. The `known` classes are never slips.

    `as_written` tells the user how to keep the labels as they are.
    """
    counts = class_counts(items)
    # A folder is never called NA by accident.
    typed = {canonical(item.label) for item in items if item.label and item.label not in re.split(r"[/\\#]", item.path)}
    if len(counts) == 1 and is_filler(min(counts)) and min(counts) not in known | typed:  # As in `test/images/`.
        return without_labels(items)
    _refuse_several_in_a_cell(typed - known, set(counts), source, as_written)
    meant: dict[str, str | None] = {}
    for name in counts.keys() - known:
        if _ALIASES.get(name) in known:
            meant[name] = _ALIASES[name]

    doubtful = sorted(name for name in typed - known if MISSING_LABEL.fullmatch(name) or name.casefold() == "none")
    kept = [name for name in doubtful if _may_be_a_class(name, counts.keys() - doubtful)]
    missing = [name for name in doubtful if name not in kept]
    if kept:
        shown = _counted(kept, counts)
        log.warning(
            "Taking %s in %s for a class. If it means that there is no label, empty those cells.", shown, source
        )
    if missing:
        shown = _counted(missing, counts)
        log.warning("Taking %s in %s for a missing label. If it is a class, %s.", shown, source, as_written)
        meant |= dict.fromkeys(missing)

    spellings = _usual_spellings(Counter({name: count for name, count in counts.items() if name not in meant}), known)
    # In letters and codes such as `Aa`, the case may be the point.
    apart = [name for name in spellings if len(name) <= 2 and not name.isdecimal()]
    joined = {name: usual for name, usual in spellings.items() if name not in apart}
    if apart:
        pairs = listing(f"{spellings[name]} and {name}" for name in apart)
        log.warning("These classes of %s are spelt almost alike, and are kept apart: %s.", source, pairs)
    if joined:
        changes = listing(f"{name} as {usual} ({counts[name]:,})" for name, usual in joined.items())
        log.warning("Reading the label %s in %s. If they are different classes, %s.", changes, source, as_written)
        meant |= joined
    return [_relabelled(item, meant) for item in items]


def _refuse_several_in_a_cell(typed: set[str], names: set[str], source: str, as_written: str) -> None:
    """Each combination would become a class. A hierarchy such as `animal|dog`, or a list of synonyms, is one label."""
    between_bars = Counter(part for name in names for part in set(_parts(name, "[|]")))
    for name in sorted(typed):
        barred, listed = _parts(name, "[|]"), _parts(name, "[,;]")
        is_barred = len(barred) > 1 and all(between_bars[part] > 1 for part in barred)
        if is_barred or (len(listed) > 1 and set(listed) <= names) or LIST_OF_SEVERAL.search(name):
            raise InputError(
                f"{source} has several labels in one cell, such as {name}, and rlle gives each image one class. Keep "
                f"one label for each image. If each combination is a class, {as_written}."
            )


def _parts(name: str, separator: str) -> list[str]:
    return [part.strip() for part in re.split(separator, name)]


def _relabelled(item: Item, meant: dict[str, str | None]) -> Item:
    name = canonical(item.label or "")
    return replace(item, label=meant[name]) if name in meant else item


def _may_be_a_class(name: str, others: set[str]) -> bool:
    """`none` is a usual class of defects, NA is one among codes, and -1 is one beside 1 or -2."""
    if name.startswith("-1"):
        return others <= {"0", "1", "+1", "0.0", "1.0"} or any(re.match(r"-\d", other) for other in others)
    is_code = name.isalpha() and len(name) == 2 and all(len(other) <= 5 and other[0].isupper() for other in others)
    return name.casefold() == "none" or (is_code and all(other.isupper() == name.isupper() for other in others))


def _usual_spellings(counts: Counter[str], known: set[str]) -> dict[str, str]:
    """Map `Hat` and `hat.` to `hat`, or `1.0` to `1`: to the model's spelling, or else to the commonest."""
    alike = defaultdict(list)
    for name in sorted(counts, key=lambda name: (name not in known, -counts[name], name)):
        plain = " ".join(unicodedata.normalize("NFKC", name).casefold().split())
        alike[re.sub(r"(?<=\w)\.0?$", "", plain)].append(name)
    return {name: first for first, *others in alike.values() for name in others if name not in known}


def _counted(names: list[str], counts: Counter[str]) -> str:
    return listing((f"{name} ({counts[name]:,})" for name in names), 10)
