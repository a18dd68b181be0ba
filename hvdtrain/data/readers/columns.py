"""Finds the image and the label in each row of a list file: by the header, if any, and never by a guess."""

import re
from collections.abc import Callable, Container
from contextlib import suppress
from itertools import islice

from hvdtrain.data.readers import lists, splits
from hvdtrain.data.readers.folder import Folder
from hvdtrain.errors import InputError

_IMAGE_TITLE = re.compile(
    r"(image|img|file|photo|picture)s?(id|path|name|file|filename)?|path|name|id|number"
)
_LABEL_TITLE = re.compile(r"(label|class|category|target|wnid|synset)(e?s|id|index|idx|name)?")
#: A column with one of these titles holds splits, whatever its cells are.
_SPLIT_TITLE = re.compile(r".*split(s|name|type)?|(data)?partition")
#: So does a column with such a title, whose cells are yes or no.
_SPLIT_QUESTION = re.compile(r"is(train|val|test)(id|ing|idation)?(image)?")
_ANSWERS = {word: word[0] in "ty1" for word in ("true", "t", "yes", "y", "1", "false", "f", "no", "n", "0")}
_NO_LABELS = ("fold", "split", "size", "width", "height")
_FILE_NAME = re.compile(r"/|\.[a-z][a-z0-9]{1,4}$", re.IGNORECASE)


class Unlabelled(InputError):
    """The table lacks the column of labels."""


class Columns:
    """Reads one file's lines in turn.

    `exists` tells whether a cell names an image that is there, and `classes` are the names known so far.
    """

    def __init__(
        self, folder: Folder, path: str, exists: Callable[[str], bool], classes: Container[str] = ()
    ) -> None:
        self._notes, self._path, self._exists, self._classes = folder.notes, path, exists, classes
        #: Each a title, or a number that counts from 1, or back from -1.
        self.image_column, self.label_column = folder.options.image_column, folder.options.label_column
        self._above: list[tuple[int, str]] = []
        self._header: list[str] = []
        self._image = self._label = 0
        #: The columns of a table that has one for each class.
        self._one_hot: list[int] = []
        self._split: int | None = None
        #: What the latest row's column of splits holds, if there is one.
        self.split: str | None = None
        #: False if only the first cell suggests that the column holds splits, so that it may be ignored.
        self.splits_surely = False
        #: Known from the first entry on.
        self.delimiter: str | None = None

    @property
    def is_plain(self) -> bool:
        """Whether each row is known to end in its image and its label."""
        if self._header:
            return not self._one_hot and self._image + 1 == self._label == len(self._header) - 1
        return bool(self.delimiter) and not (self.image_column or self.label_column)

    @property
    def label_title(self) -> str | None:
        return self._header[self._label] if self._header and not self._one_hot else None

    def read(self, number: int, line: str) -> tuple[str, str] | None:
        """Return a row's image and label, or None for a row above the entries."""
        first = self.delimiter is None
        if first:
            if len(self._above) < lists.MAX_HEADER_ROWS and not (
                self._is_under_header(line) or self._could_be_entry(line)
            ):
                self._above.append((number, line))
                return None
            self._begin(line)
        if not self._header:
            image, label = self._without_header(number, line, first)
        else:
            cells = self._under_header(number, line)
            if cells == self._header:  # A repeated header comes from joining files.
                return None
            image = cells[self._image]
            label = self._marked(number, cells) if self._one_hot else cells[self._label]
            self.split = (
                None if self._split is None else split_in(self._header[self._split], cells[self._split])
            )
        if not label:
            raise (Unlabelled if first else InputError)(f"{self._path}, line {number}: the label is missing.")
        if not self._is_image(image):
            raise self._unexpected(number, line)
        return image, label

    def _marked(self, number: int, cells: list[str]) -> str:
        marks = {self._header[i]: lists.whole_number(cells[i]) for i in self._one_hot}
        if sorted(marks.values(), key=str) != [0] * (len(marks) - 1) + [1]:
            problem = (
                f"the columns {_shown(list(marks))} do not hold one 1 and else 0, as one class for each "
                "image would. Multi-label data need a script of your own. If one column is the label, give "
                "--label-column"
            )
            raise lists.bad_line(self._path, number, problem)
        return next(name for name, mark in marks.items() if mark)

    def _is_image(self, cell: str) -> bool:
        return bool(cell) and (lists.has_image_extension(cell) or self._exists(cell))

    def _is_under_header(self, line: str) -> bool:
        if not self._above or (delimiter := lists.delimiter_of(self._above[-1][1])) == " ":
            return False
        above, here = (map(_plain, _cells(each, delimiter)) for each in (self._above[-1][1], line))
        return any(map(_is_title, above)) and not any(map(_is_title, here))

    def _could_be_entry(self, line: str) -> bool:
        delimiter = lists.delimiter_of(line)
        cells = _cells(line, delimiter)
        # A table with a column for each class has their names in its header.
        is_header = any(_IMAGE_TITLE.fullmatch(_plain(cell)) for cell in cells if cell not in self._classes)
        labelled = not is_header and any(
            cell in self._classes or lists.whole_number(cell) is not None for cell in cells
        )
        if delimiter != " ":
            return labelled or any(map(self._is_image, cells))
        # A title in words may well hold a year.
        named = any(map(lists.has_image_extension, cells)) or self._exists(cells[0])
        return named or self._exists(" ".join(cells[:-1])) or (labelled and bool(_FILE_NAME.search(cells[0])))

    def _begin(self, line: str) -> None:
        """Sort out the rows above the first entry."""
        self.delimiter = lists.delimiter_of(line)
        for number, above in reversed(self._above):
            delimiter = lists.delimiter_of(above)
            titles = _cells(above, delimiter)
            cells = _cells(line, delimiter)
            wanted = {_plain(each) for each in (self.image_column, self.label_column) if each}
            known = [t for t in map(_plain, titles) if t in wanted or _is_title(t)]
            # Column names in a language of the user's own can be told from a title only by their shape.
            shaped = delimiter == self.delimiter != " " and len(titles) == len(cells)
            named = len(known) > (delimiter == " ") and (len(cells) > 1 or delimiter != " ")
            if not self._header and len(titles) > 1 and (named or shaped):
                self._header, self.delimiter = titles, delimiter
                self._choose(cells)
                if known:
                    continue
            if not _is_title(_plain(above)):
                self._notes.append(f"{self._path}, line {number}: {above[:80]!r} is taken for a heading.")

    def _choose(self, cells: list[str]) -> None:
        titles = list(map(_plain, self._header))
        image = self._chosen("--image-column", self.image_column, len(titles))
        label = self._chosen("--label-column", self.label_column, len(titles))
        labels = [i for i, title in enumerate(titles) if _LABEL_TITLE.fullmatch(title) and i != image]
        # A column with no title is a spreadsheet's or pandas's row numbers.
        others = [i for i, title in enumerate(self._header) if title and i != label and i not in labels]
        if image is None:
            seen = [i for i in others if i < len(cells)]
            named = [i for i in seen if lists.has_image_extension(cells[i])]
            found = named or [i for i in seen if self._is_image(cells[i])] or others
            image = self._only("image", [i for i in found if _IMAGE_TITLE.fullmatch(titles[i])] or found)
        spare = [i for i in range(len(titles)) if i not in (image, label, *labels)]
        titled = [
            i for i in spare if _SPLIT_TITLE.fullmatch(titles[i]) or _SPLIT_QUESTION.fullmatch(titles[i])
        ]
        # A column that could be the label may well begin with the class "train".
        seeming = [i for i in spare if i < len(cells) and splits.of_cell(cells[i]) and len(titles) > 2]
        self._split = next(iter(titled or seeming), None)
        self.splits_surely = bool(titled or (seeming and label is None and not labels))
        if label is None:
            taken = (image, self._split)
            rest = labels or [i for i in others if i not in taken and titles[i] not in _NO_LABELS]
            marks = [lists.whole_number(cells[i]) if i < len(cells) else None for i in rest]
            if not labels and len(rest) > 1 and set(marks) <= {0, 1} and 1 in marks:
                self._one_hot, rest = rest, rest[:1]
            label = self._only("label", rest)
        if image == label:
            raise InputError(f"{self._path}: --image-column and --label-column name the same column.")
        self._image, self._label = image, label

    def _only(self, what: str, candidates: list[int]) -> int:
        if len(candidates) != 1:
            raise (InputError if candidates else Unlabelled)(
                f"{self._path} has the columns {_shown(self._header)}. "
                f"Say which one holds the {what}, with --{what}-column."
            )
        return candidates[0]

    def _chosen(self, flag: str, given: str | None, width: int) -> int | None:
        if given is None:
            return None
        matching = [i for i, title in enumerate(self._header) if _plain(title) == _plain(given)]
        position = lists.whole_number(given)
        if position and abs(position) <= width:
            return position - 1 if position > 0 else width + position
        if len(matching) != 1:
            has = f"the columns {_shown(self._header)}" if self._header else f"no header, and {width} columns"
            raise Unlabelled(
                f"{flag} is {given!r}, but {self._path} has {has}. Give a title, or a number from 1."
            )
        return matching[0]

    def _under_header(self, number: int, line: str) -> list[str]:
        assert self.delimiter
        fields, width, at = lists.split(line, self.delimiter), len(self._header), self._image
        # A name may hold the delimiter, and have been saved without quotes.
        for stop in range(at + 1, at + 2 + len(fields) - width):
            if self._is_image((name := self.delimiter.join(fields[at:stop])).strip()):
                fields[at:stop] = [name]
                break
        if len(fields) > width and self.delimiter == " " and self._label == width - 1:
            fields[width - 1 :] = [" ".join(fields[width - 1 :])]
        if len(fields) > width and self.delimiter != "\t":
            raise lists.bad_line(
                self._path, number, f"it has {len(fields)} fields, and the header has {width}"
            )
        return [field.strip() for field in fields] + [""] * (width - len(fields))

    def _without_header(self, number: int, line: str, first: bool) -> tuple[str, str]:
        delimiter = lists.delimiter_of(line)
        fields = lists.split(line, delimiter)
        cells = [field.strip() for field in fields]
        at = self._chosen("--image-column", self.image_column, len(cells))
        label = self._chosen("--label-column", self.label_column, len(cells))
        if at is None:
            images = [i for i, cell in enumerate(cells) if lists.has_image_extension(cell)]
            present = (i for i, cell in enumerate(cells) if i != label and self._is_image(cell))
            at = next(iter(images or present), None)
        if label is not None:
            return "" if at is None else cells[at], cells[label]
        if at is None and delimiter == " " and len(cells) > 2:  # A name with spaces and no extension.
            return " ".join(cells[:-1]), cells[-1]
        if at is None or at == len(cells) - 1:
            raise self._unexpected(number, line, Unlabelled if first and at == 0 else InputError)
        after = cells[at + 1 :]
        if delimiter == " " and not all(lists.whole_number(each) is not None for each in after):
            after = [" ".join(after)]
        if len(after) > 1 and after[0] and (after[0] not in self._classes or after[0].isdigit()):
            problem = f"any of {_shown(after)} could be the label. Add a header, or give --label-column"
            raise lists.bad_line(self._path, number, problem)
        image = cells[at] if self.image_column else self._whole_name(line, fields[: at + 1], delimiter)
        return image, after[0]

    def _whole_name(self, line: str, fields: list[str], delimiter: str) -> str:
        """Return the last of these fields, joined with those before it that are part of the same name."""
        if delimiter == " " and '"' not in line:
            return line[: line.rindex(fields[-1]) + len(fields[-1])].strip() if len(fields) > 1 else fields[0]
        joined = (delimiter.join(fields[start:]).strip() for start in range(len(fields) - 1))
        return next(filter(self._exists, () if delimiter == "\t" else joined), fields[-1].strip())

    def _unexpected(self, number: int, line: str, kind: type[InputError] = InputError) -> InputError:
        problem = f"expected the name of an image that is there, and then its label, not {line[:200]!r}"
        return kind(str(lists.bad_line(self._path, number, problem)))


def titles_in(path: str) -> tuple[bool, bool]:
    """Whether a row at the top has a title for images, and whether it has one for labels too."""
    with suppress(InputError):
        for _, line in islice(lists.read_lines(path), lists.MAX_HEADER_ROWS):
            titles = list(map(_plain, _cells(line, lists.delimiter_of(line))))
            if any(_IMAGE_TITLE.fullmatch(each.removesuffix("s")) for each in titles):
                return True, any(map(_LABEL_TITLE.fullmatch, titles))
    return False, False


def _cells(line: str, delimiter: str) -> list[str]:
    return [field.strip() for field in lists.split(line, delimiter)]


def _plain(title: str) -> str:
    return re.sub(r"[\s_.-]", "", title.casefold())


def split_in(title: str, cell: str) -> str:
    """Turn a yes or no under a title such as `is_valid` into a split's name. Other cells stay as they are."""
    if (question := _SPLIT_QUESTION.fullmatch(_plain(title))) and cell.lower() in _ANSWERS:
        otherwise = "val" if question[1] == "train" else "train"
        return question[1] if _ANSWERS[cell.lower()] else otherwise
    return cell


def _is_title(plain: str) -> bool:
    return bool(_IMAGE_TITLE.fullmatch(plain) or _LABEL_TITLE.fullmatch(plain))


def _shown(cells: list[str]) -> str:
    return ", ".join(repr(cell[:40]) for cell in cells[:20]) + ", ..." * (len(cells) > 20)
