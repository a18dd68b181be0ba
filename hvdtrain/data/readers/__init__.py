"""One reader per format. A reader returns None for a folder that is not of its format.

It lists files through the `Folder`, so that the cached index notices a change, and raises `InputError` with
the file and line. Readers of image files join `_READERS`. Those of arrays join `_IN_MEMORY` in `opening.py`.
"""

from dataclasses import replace

from hvdtrain.data.index import Dataset
from hvdtrain.data.leakage import without_copies
from hvdtrain.data.readers import class_folders, map_files, tables, tfrecords
from hvdtrain.data.readers.folder import Folder
from hvdtrain.errors import InputError

#: In the order tried: map files and shards often lie beside the class folders that they were made from.
_READERS = (map_files.read, tfrecords.read, tables.read, class_folders.read)


def read_folder(folder: Folder) -> Dataset:
    """Index a folder of image files, in whichever format it has."""
    for reader in _READERS:
        if (data := reader(folder)) is not None:
            return without_copies(replace(data, notes=(*_unread(folder), *folder.notes)))
    raise InputError(
        f"{folder.root} holds no data that hvdtrain reads. Expected class folders (train/cat/1.jpg), "
        "train.csv beside a folder of images, train_map.txt, TFRecord shards (train-00000-of-01024), an .npz "
        "file, IDX files (train-images-idx3-ubyte) or CIFAR-10's batches. If tables or lists are in another "
        "folder, give that as --config-dir." + "".join(f" {note}" for note in _unread(folder))
    )


def _unread(folder: Folder) -> list[str]:
    return [
        f"{len(folder.unread):,} files, such as {folder.path(first)}, are left out, as their format cannot "
        "be read. If they are images, convert them to JPEG or PNG."
        for first in sorted(folder.unread)[:1]
    ]
