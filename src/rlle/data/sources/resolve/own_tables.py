"""The label tables that lie in a folder or an archive, as Kaggle, Roboflow and Hugging Face publish them."""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import PurePath

from rlle.data.items import EncodedItem, FileItem, Item
from rlle.data.pages import files_named_by_page, pages_of
from rlle.data.sources.base import Listing, Request
from rlle.data.sources.resolve.label_tables import Table, read_table
from rlle.data.sources.resolve.locating import Index
from rlle.data.sources.resolve.splits import kind_of, kind_serving
from rlle.errors import EmptySourceError, InputError, UnreadableImageError, listing

# ruff: noqa: PTH100, PTH120

# Kaggle's sample submission has made-up labels, and `~$` marks Excel's lock file.
_NO_LABELS = re.compile(r"submission|readme|licen[sc]e|^~\$", re.IGNORECASE)


@dataclass(frozen=True)
class Layout:
    """The images that the folders give for a split, and the tables that lie near them."""

    images: list[Item]
    split: str | None
    """The kind of split whose folder holds them, if there is such a folder."""
    tables_inside: list[EncodedItem]
    tables_above: list[EncodedItem]
    """Those that lie outside the split's folder."""
    all_images: Callable[[], Iterable[Item]]
    """Of every split."""

    @cached_property
    def paths(self) -> set[str]:
        return _paths_of(self.images)

    @cached_property
    def has_classes(self) -> bool:
        return len({item.label for item in self.images} - {None}) > 1


@dataclass(frozen=True)
class _Selection:
    """The tables that pass one test, and what there is to say of the others."""

    tables: list[Table]
    warnings: list[str]


def with_own_tables(layout: Layout, request: Request) -> Listing:
    """Let tables label the images, and pick the split's among them. They never add an image."""
    read = _read_tables(layout, request)
    layout = _with_named_pages(layout, read.tables)
    of_split = _of_the_split(read.tables, request)
    own = _about_the_folder(of_split, layout)
    labelling = _giving_labels(own.tables, layout, request)
    labelling_paths = {table.path for table in labelling.tables}
    warnings = [*read.warnings, *own.warnings, *labelling.warnings]

    kept_paths = {table.path for table in of_split}
    elsewhere = [item for table in read.tables if table.path not in kept_paths for item in table.items]
    wants_labels = not labelling.tables and not layout.has_classes
    for table in own.tables:
        gives_labels = table.path in labelling_paths
        warnings += table.warnings
        if gives_labels:
            warnings += _warnings_of_several_classes(table)
        if gives_labels or table.splits:
            elsewhere += table.other_items
            warnings += _warnings_of_missing_images(table, layout)
        if gives_labels or wants_labels:
            warnings += table.label_warnings

    splitting = [table for table in own.tables if table.splits]
    chosen = _paths_of(item for table in splitting for item in table.items)
    left_out = _paths_of(elsewhere) - chosen
    # An image that no split lists would otherwise be in every split.
    strays = layout.paths - chosen - left_out if splitting and not layout.split else set()
    if strays:
        warnings.append(f"Leaving out the images that no table puts in a split: {listing(sorted(strays), 3)}.")
        left_out |= strays

    rows = _rows_by_image(own.tables, labelling.tables)
    no_row = FileItem("", None)
    images = []
    for item in layout.images:
        path = os.path.abspath(item.path)
        if path not in left_out:
            row = rows.get(path, no_row)
            images.append(replace(item, label=row.label if labelling.tables else item.label, columns=row.columns))
    return Listing(
        images,
        splits=[] if layout.split else [split for table in splitting for split in table.splits],
        origins=[origin for table in labelling.tables for origin in table.origins],
        classes=_classes_in(labelling.tables) if request.split == "train" and not layout.split else [],
        has_choice=bool(request.choice and labelling.tables),
        warnings=warnings,
    )


def _with_named_pages(layout: Layout, tables: Sequence[Table]) -> Layout:
    rows = (row for table in tables for row in (*table.items, *table.other_items))
    paged = set(map(os.path.abspath, files_named_by_page(rows)))
    if not paged:
        return layout
    files = (pages_of(item) if os.path.abspath(item.path) in paged else [item] for item in layout.images)
    return replace(layout, images=[page for pages in files for page in pages])


def _paths_of(items: Iterable[Item]) -> set[str]:
    return {os.path.abspath(item.path) for item in items}


def _file_name(path: str) -> str:
    return PurePath(path).name.rpartition("#")[2]


def _named_images(table: Table, layout: Layout) -> set[str]:
    return layout.paths & _paths_of([*table.items, *table.other_items])


def _classes_in(tables: Sequence[Table]) -> list[str]:
    return sorted({item.label for table in tables for item in table.items if item.label})


def _read_tables(layout: Layout, request: Request) -> _Selection:
    """Read the tables that name any of the images."""
    of_split = Index(lambda: (item.path for item in layout.images))
    of_all_splits = Index(lambda: (item.path for item in layout.all_images()))
    tables = []
    warnings = []
    for file in (*layout.tables_inside, *layout.tables_above):
        name = _file_name(file.path)
        is_outside = layout.split is not None and file not in layout.tables_inside
        if _NO_LABELS.search(name) or (is_outside and kind_of(name) not in (None, layout.split)):
            continue
        # A table of several splits must not take train/1.jpg for test/1.jpg.
        index = of_all_splits if is_outside and not kind_of(name) and not layout.has_classes else of_split
        bases = (os.path.dirname(file.path), "") if isinstance(file, FileItem) else ()
        try:
            table = read_table(file.path, file.read(), request, bases, index)
        except EmptySourceError:
            continue
        except (InputError, UnreadableImageError) as error:
            if not layout.has_classes:
                warnings.append(f"Passing over {file.path}: {error}")
            continue
        if _named_images(table, layout) and not _holds_predictions(table):
            tables.append(table)
    return _Selection(tables, warnings)


def _holds_predictions(table: Table) -> bool:
    """Tell the rows of `rlle score`."""
    return any("epistemic" in (item.columns or ()) for item in table.items[:1])


def _of_the_split(tables: list[Table], request: Request) -> list[Table]:
    """Of `train.csv` and `test.csv`, keep the one that is asked for."""
    kinds = [kind_of(_file_name(table.path)) for table in tables]
    wanted = kind_serving(kinds, request.split)
    if wanted is None or len(set(kinds) - {None}) < 2:
        return tables
    kept = []
    for table, kind in zip(tables, kinds, strict=True):
        if kind == wanted:
            kept.append(replace(table, splits=[*table.splits, _file_name(table.path)]))
        elif kind is None:
            kept.append(table)
    return kept


def _about_the_folder(tables: list[Table], layout: Layout) -> _Selection:
    """A table of a few of the images, as `rlle review` saves one, is not the folder's own."""
    kept = []
    warnings = []
    for table in tables:
        name = _file_name(table.path)
        named = len(_named_images(table, layout))
        has_own_name = kind_of(name) or name.lower().startswith("metadata.")
        if 2 * named >= len(layout.paths) or table.splits or (has_own_name and not layout.has_classes):
            kept.append(table)
        elif table.origins and not layout.has_classes:
            warnings.append(f"{table.path} names only {named} of the {len(layout.paths)} images. To use it, name it.")
    return _Selection(kept, warnings)


def _giving_labels(tables: list[Table], layout: Layout, request: Request) -> _Selection:
    """Subfolders are the classes, unless a label column has other names and cuts across them, as across batches."""
    labelled = [table for table in tables if table.origins]
    if not labelled or not layout.has_classes or request.choice:
        return _Selection(labelled, [])
    folder_of = {os.path.abspath(item.path): item.label for item in layout.images}
    kept = []
    warnings = []
    for table in labelled:
        found = {(folder_of.get(os.path.abspath(item.path)), item.label) for item in table.items}
        pairs = {(folder, label) for folder, label in found if folder and label}
        folders = {folder for folder, _ in pairs}
        labels = {label for _, label in pairs}
        if table.is_guess or len(pairs) == len(folders) == len(labels):
            continue
        share_names = set(map(str.casefold, folders)) & set(map(str.casefold, labels))
        if len(pairs) > len(labels) > 1 and not share_names:
            kept.append(table)
            shown = listing(sorted(folders), 3)
            warnings.append(f"{table.path} gives the labels, so the subfolders {shown} are no classes.")
        else:
            warnings.append(f"The subfolders give the labels, although {table.path} has others. To use those, name it.")
    return _Selection(kept, warnings)


def _rows_by_image(tables: list[Table], labelling: list[Table]) -> dict[str, Item]:
    """Return one row for each image. Only a row of the `labelling` tables keeps its label."""
    rows: dict[str, Item] = {}
    for table in labelling:
        for item in table.items:
            earlier = rows.get(os.path.abspath(item.path))
            if item.label and earlier and earlier.label != item.label:
                raise InputError(
                    f"The labels could be in {listing(each.path for each in labelling)}, which disagree: {item.path} "
                    f"is {earlier.label} and {item.label}. Name one of the tables."
                )
        rows |= _labelled_rows(table)
    for table in tables:
        for item in table.items:
            rows.setdefault(os.path.abspath(item.path), replace(item, label=None))
    return rows


def _labelled_rows(table: Table) -> dict[str, Item]:
    """A row for each box, or for each label, may give an image several classes. It then gets none."""
    rows: dict[str, Item] = {}
    for item in table.items:
        if item.label:
            path = os.path.abspath(item.path)
            agrees = rows.get(path, item).label == item.label
            rows[path] = item if agrees else replace(item, label=None)
    return rows


def _warnings_of_several_classes(table: Table) -> list[str]:
    several = [item.path for item in _labelled_rows(table).values() if item.label is None]
    if not several:
        return []
    return [f"{table.path} gives these images several classes, so they get none: {listing(several)}."]


def _warnings_of_missing_images(table: Table, layout: Layout) -> list[str]:
    missing = [item.path for item in table.items if os.path.abspath(item.path) not in layout.paths]
    if layout.split and not kind_of(_file_name(table.path)):  # Its other rows are those of the other splits.
        missing = [path for path in missing if "#" not in path and not os.path.lexists(path)]
    if not missing:
        return []
    return [f"{len(missing):,} rows of {table.path} name images that are missing: {listing(missing, 3)}."]
