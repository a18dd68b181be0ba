"""The rows of one table, each with its image found."""

import os
import re
from collections.abc import Container, Iterator
from typing import NamedTuple

from hvdtrain.data.readers import lists
from hvdtrain.data.readers.columns import Columns
from hvdtrain.data.readers.folder import Folder
from hvdtrain.data.readers.named_images import IMAGENET, NamedImages
from hvdtrain.errors import InputError

MAX_BYTES = 256 << 20
#: What pandas, R, databases and spreadsheets write for a missing value.
_NO_VALUE = re.compile(r"nan|NaN|-?[Ii]nf|NA|<NA>|#?[Nn]/[Aa]|null|NULL|#[A-Z/0]+[!?]")


class Row(NamedTuple):
    line: int
    image: str
    label: str
    split: str | None


class Table:
    def __init__(self, folder: Folder, name: str, images: NamedImages, classes: Container[str] = ()) -> None:
        self.path, self.images, self._classes = folder.watch(name), images, classes
        if (size := os.path.getsize(self.path)) > MAX_BYTES:
            raise InputError(f"{self.path} has {size:,} bytes, more than the limit of {MAX_BYTES >> 20} MiB.")
        #: ImageNet's own lists end in an image's number and a label from 1.
        self.numbered = bool(classes) and images.are_imagenets and self._ends_in_numbers()
        exists = (lambda cell: lists.whole_number(cell) is not None) if self.numbered else images.exists
        self.columns = Columns(folder, self.path, exists, classes)
        if self.numbered:
            self.columns.image_column = self.columns.image_column or "-2"
            self.columns.label_column = self.columns.label_column or "-1"

    def rows(self) -> Iterator[Row]:
        width = 0
        for number, line in lists.read_lines(self.path):
            if not (entry := self.columns.read(number, line)):
                continue
            fields = len(lists.split(line, lists.delimiter_of(line))) if self.numbered else 1
            width = width or fields
            if fields != width:  # If a cell were missing, other numbers would be read as the last two.
                raise lists.bad_line(
                    self.path, number, f"it has {fields} fields, but those above have {width}"
                )
            given = f"{IMAGENET}{lists.whole_number(entry[0]):08d}.JPEG" if self.numbered else entry[0]
            if len(found := self.images.find(given)) > 1:
                raise lists.bad_line(self.path, number, f"{given!r} could be {found[0]} or {found[1]}")
            label = entry[1] if entry[1] in self._classes else lists.normalized(entry[1])
            if label not in self._classes and _NO_VALUE.fullmatch(label):
                raise lists.bad_line(
                    self.path, number, f"the label is {label}, which stands for a missing value"
                )
            yield Row(number, found[0] if found else self.images.missing(given), label, self.columns.split)
        if not width:
            raise InputError(
                f"{self.path} lists no images. Each line should be an image's name and its label."
            )

    def _ends_in_numbers(self) -> bool:
        """Whether no row names its image without also giving that image's number before the label."""
        for _, line in lists.read_lines(self.path):
            cells = lists.split(line, lists.delimiter_of(line))
            number = lists.whole_number(cells[-2].strip()) if len(cells) > 1 else None
            if IMAGENET in line and (number is None or f"{IMAGENET}{number:08d}" not in line):
                return False
            if IMAGENET not in line and any(lists.has_image_extension(cell.strip()) for cell in cells):
                return False
        return True
