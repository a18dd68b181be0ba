"""A table of images and labels: Kaggle's `train.csv` beside its images, or the list for a flat `val/`."""

import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import islice

from hvdtrain.data.index import Dataset, Examples
from hvdtrain.data.readers import class_list, lists, split_lists, splits
from hvdtrain.data.readers.columns import Unlabelled, titles_in
from hvdtrain.data.readers.folder import Folder
from hvdtrain.data.readers.named_images import NamedImages
from hvdtrain.data.readers.table_file import Row, Table
from hvdtrain.data.stores import FilesBuilder
from hvdtrain.errors import InputError

_TRAIN = r"(.*[_-])?train(ing)?([_ -]?(labels?|set|data|annotations))?|labels"
# A name that starts with "train", such as train_test_split.txt, is that of a split list.
_VAL = r"(?!train)(.*_)?val(id|idation)?([_-].*|labels|[0-9]*)"
_TEST = r"(?!train)(.*_)?test([_-].*|labels|[0-9]*)"
_HELD_OUT = ((_VAL, splits.VAL), (_TEST, splits.TEST))
_OTHER = re.compile(rf"({_VAL}|{_TEST}|.*submission.*)\.[ct]sv", re.IGNORECASE)
#: A table with more columns than this holds pixels, and not the names of images.
_MOST_COLUMNS = 150


def read(folder: Folder) -> Dataset | None:
    trained = splits.find(folder, splits.TRAIN, flat=True)
    is_flat = trained and not folder.list(trained)[0]
    if is_flat or (not trained and folder.find_folder(splits.IMAGE_FOLDERS)):
        folder.list_places += splits.list_folders(folder)  # Such as labels/ beside images/.
    if not trained and _labels_are_in_folders(folder):
        return None
    table, validates = _main_table(folder, trained, _TRAIN), folder.options.validation
    for pattern, split in _HELD_OUT if folder.options.scoring and not (table or trained) else ():
        table, validates = table or _main_table(folder, splits.find(folder, split, flat=True), pattern), False
    if not table:
        return None
    rows, held_out, is_test = _by_split(table, folder.options.scoring)
    first: dict[str, Row] = {}
    for row in rows:
        if (earlier := first.setdefault(row.image, row)).label.casefold() != row.label.casefold():
            raise lists.bad_line(
                table.path, row.line, f"{row.image} has another label on line {earlier.line}"
            )
    if not folder.options.validation:  # --val-split could put an image's rows on both sides.
        rows = list(first.values())
    classes, labels = class_list.of_labels(folder, {row.label for row in rows})
    train = _examples(folder, [row.image for row in rows], [labels[row.label] for row in rows])
    val = train.select(slice(0))
    if validates:
        in_main_table = _labelled(folder, table, held_out, labels, first) if held_out else val, is_test
        has_val_rows = held_out and not is_test
        val, is_test = _validation(folder, table, labels, first, tests=not has_val_rows) or in_main_table
    data = Dataset("a table", classes, train, val, val_is_test=is_test)
    return split_lists.divide(folder, data, lambda: table.images, table.path)


def _labels_are_in_folders(folder: Folder) -> bool:
    """As in Food-101, where images/ has class folders, and meta/train.txt only names the training images."""
    if not (split_lists.folder_of_classes(folder) and split_lists.gives_no_labels(folder)):
        return False
    return not any(titles_in(folder.watch(name))[1] for name in _tables(folder, *folder.list_places))


def _main_table(folder: Folder, split: str | None, pattern: str) -> Table | None:
    """Return the table that labels the images, or None if there is none or their folders do."""
    top = split or folder.find_folder(splits.IMAGE_FOLDERS) or ""
    inside = folder.list(top)[0]
    may_be_classes = len(inside) > 1 and top == (split or "") and not splits.are_parts(inside)
    if may_be_classes and (top or not folder.options.label_column):
        return _in_place_of_folders(folder, top, pattern)
    name = _find(folder, pattern, "training")
    # A table with an unusual name is used only if its rows name these images.
    others = [] if name else _tables(folder, *folder.list_places, top)
    if not (name or others) or not len(images := NamedImages(folder, top)):
        return None
    return Table(folder, name, images) if (name := name or _listing(folder, others, images)) else None


def _in_place_of_folders(folder: Folder, top: str, pattern: str) -> Table | None:
    """Return a table beside class folders only if it adds something: other labels, or a column of splits.

    Most such tables were made from the folders. Other labels are refused without `--label-column`.
    """
    named = [os.path.join(at, each) for at in folder.list_places for each in _matching(folder, pattern, at)]
    for name in dict.fromkeys([*named, *_tables(folder, *folder.list_places, top)]):
        lists_images, has_labels = titles_in(folder.watch(name))
        rows: list[Row] = []
        if name in named or (lists_images and (has_labels or folder.options.label_column)):
            with suppress(InputError):
                table = Table(folder, name, NamedImages(folder, top))
                rows = [row for row in table.rows() if row.image in table.images]
        if not rows:
            if name in named or lists_images:
                folder.notes.append(
                    f"{folder.path(name)} is not used, as the folders are taken for the classes. If one of "
                    "its columns has them, give --label-column."
                )
            continue
        pairs = {(row.image.removeprefix(f"{top}/").split("/")[0], row.label.casefold()) for row in rows}
        agrees = all(len(set(side)) == len(pairs) for side in zip(*pairs, strict=True))
        if not (agrees or folder.options.label_column):
            raise InputError(
                f"The folders in {folder.path(top)} and the labels in {table.path} sort the images into "
                "different classes. For the labels, give --label-column. For the folders, move the table."
            )
        if not agrees or (not top and any(row.split != rows[0].split for row in rows)):
            return Table(folder, name, table.images)
    return None


def _tables(folder: Folder, *places: str) -> list[str]:
    found = (os.path.join(place, name) for place in dict.fromkeys(places) for name in folder.list(place)[1])
    tables = (name for name in found if name.lower().endswith((".csv", ".tsv")))
    return [name for name in tables if not _OTHER.fullmatch(os.path.basename(name))]


def _listing(folder: Folder, tables: list[str], images: NamedImages) -> str | None:
    """Return the one table whose first rows name these images."""

    def names_images(table: str) -> bool:
        with suppress(InputError):
            for _, line in islice(lists.read_lines(folder.watch(table)), lists.MAX_HEADER_ROWS + 1):
                cells = lists.split(line, lists.delimiter_of(line))
                if len(cells) < _MOST_COLUMNS and any(images.exists(cell.strip()) for cell in cells):
                    return True
        return False

    if len(found := list(filter(names_images, tables))) > 1:
        raise InputError(
            f"{folder.root} has several tables that list its images: {', '.join(found)}. Name the one for "
            "training train.csv."
        )
    return found[0] if found else None


def _by_split(table: Table, scoring: bool) -> tuple[list[Row], list[Row], bool]:
    """Return the training rows, the validation rows or else the test rows, and True for the latter."""
    rows = list(table.rows())
    named = {cell: splits.of_cell(cell) for cell in {row.split for row in rows} if cell is not None}
    # Unless the title says so, a column must name two splits, as "train" alone may be the vehicle.
    if not (table.columns.splits_surely or len(set(named.values()) - {None}) > 1):
        return rows, [], False
    parts: dict[re.Pattern[str], list[Row]] = {splits.TRAIN: [], splits.VAL: [], splits.TEST: []}
    for row in rows:
        if not (split := named[row.split or ""]):
            problem = f"the split is {row.split!r}, and not train, val or test"
            raise lists.bad_line(table.path, row.line, problem)
        parts[split].append(row)
    held_out = parts[splits.VAL] or parts[splits.TEST]
    if not (parts[splits.TRAIN] or scoring):
        raise InputError(f"{table.path} has no row whose split is train.")
    if not parts[splits.TRAIN]:
        return held_out, [], False
    return parts[splits.TRAIN], held_out, not parts[splits.VAL]


def _validation(
    folder: Folder, train: Table, labels: Mapping[str, int], trained: Mapping[str, Row], *, tests: bool
) -> tuple[Examples, bool] | None:
    """Read the table for validation, or else with `tests` the one for testing. True marks the latter."""
    for pattern, split in _HELD_OUT[: 1 + tests]:
        top, name = splits.find(folder, split, flat=True), _find(folder, pattern, "validation")
        inside = [f"{top}/{each}" for each in _matching(folder, ".*", top)] if top and not name else []
        if not (name or inside):
            continue
        images = NamedImages(folder, top) if top else train.images
        if name := name or _listing(folder, inside, images):
            table = Table(folder, name, images, labels)
            if pattern == _VAL:
                return _labelled(folder, table, table.rows(), labels, trained), False
            # A competition's test set has no labels, but may have other columns.
            table.columns.label_column = train.columns.label_title or table.columns.label_column
            try:
                return _labelled(folder, table, table.rows(), labels, trained), True
            except Unlabelled:
                folder.notes.append(f"{table.path} has no labels, so it is not used for validation.")
    return None


def read_val_list(folder: Folder, top: str, labels: Mapping[str, int | None]) -> Examples | None:
    """For class folders: the images of `top` with their labels, from a list beside it or inside it."""
    is_test = splits.TEST.fullmatch(top.partition("/")[0])
    if not (name := _find(folder, _TEST if is_test else _VAL, f"{top}/", top)):
        return None
    table = Table(folder, name, NamedImages(folder, top), labels)
    return _labelled(folder, table, table.rows(), labels, {}, by_place=True)


def _matching(folder: Folder, stem: str, place: str) -> list[str]:
    pattern = re.compile(rf"({stem})\.(txt|csv|tsv)", re.IGNORECASE)
    return list(filter(pattern.fullmatch, folder.list(place)[1]))


def _find(folder: Folder, stem: str, purpose: str, *more: str) -> str | None:
    for place in (*folder.list_places, *more):
        found = _matching(folder, stem, place)
        if len(found) > 1:
            raise InputError(
                f"{folder.path(place)} has several lists for {purpose}: {', '.join(found)}. "
                "Keep one, or put it in a folder of its own and give that as --config-dir."
            )
        if found:
            return os.path.join(place, found[0])
    return None


def _labelled(
    folder: Folder,
    table: Table,
    rows: Iterable[Row],
    labels: Mapping[str, int | None],
    trained: Mapping[str, Row],
    by_place: bool = False,
) -> Examples:
    """Return the rows as examples, leaving out the classes whose label is None.

    With `by_place`, a number that is not a class's name is taken as an index into the classes.
    """
    order, kept = list(labels), {}
    seen: dict[str, int] = {}
    spelling = {class_list.folded(name): name for name in labels}
    for row in rows:
        if row.image in trained:
            problem = f"{row.image} is a training image too, on line {trained[row.image].line} of its table"
            raise lists.bad_line(table.path, row.line, problem)
        if seen.setdefault(row.image, row.line) != row.line:
            raise lists.bad_line(table.path, row.line, f"{row.image} is also on line {seen[row.image]}")
        number, first = lists.whole_number(row.label), int(table.numbered)
        # Kaggle's ImageNet list has bounding boxes after the class.
        word, *boxes = row.label.split()
        names = [row.label, spelling.get(class_list.folded(row.label), ""), str(number)]
        names += [word] * (len(boxes) > 1 and all(map(str.isdigit, boxes)))
        name = None if first and number is not None else next((n for n in names if n in labels), None)
        if name is None and by_place and number is not None and 0 <= number - first < len(order):
            if first and not folder.find_list("meta_data.txt"):
                raise InputError(
                    f"{table.path} numbers the classes as ImageNet's devkit does, which is not the folders' "
                    "order. List the classes in that order in meta_data.txt, or label the images with their "
                    "names."
                )
            name = order[number - first]
        if name is None:
            span = f"{first} to {len(order) - 1 + first:,}"
            problem = (
                f"neither a training class nor a whole number from {span}"
                if by_place
                else "no training class"
            )
            raise lists.bad_line(table.path, row.line, f"the label {row.label!r} is {problem}")
        if (label := labels[name]) is not None:
            kept[row.image] = label
    return _examples(folder, list(kept), list(kept.values()))


def _examples(folder: Folder, images: list[str], labels: list[int]) -> Examples:
    files = FilesBuilder(folder.root)
    files.extend(images, labels)
    return Examples.of(*files.finish())
