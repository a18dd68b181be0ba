"""Indexes that were costly to build, kept outside the data folder."""

import hashlib
import json
import logging
import os
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import platformdirs
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from hvdtrain import __version__
from hvdtrain.data.index import Dataset, Examples
from hvdtrain.data.readers import read_folder
from hvdtrain.data.readers.folder import Folder, ReadOptions, Stamp, unchanged
from hvdtrain.data.stores import Files

log = logging.getLogger(__name__)

#: An index is kept if it has this many images, or took this long to build.
COSTLY_IMAGES = 10_000
COSTLY_SECONDS = 1.0
#: File times can be this coarse, so a later change to a younger file might leave its stamp as it is.
SETTLE_SECONDS = 2.0

#: Raise this when a change to a reader gives another index for the same folder.
_RULES = 5
_ARRAYS = ("names", "ends", "spans")


def cache_dir() -> Path:
    return Path(os.environ.get("HVDTRAIN_CACHE_DIR") or platformdirs.user_cache_dir("hvdtrain")).expanduser()


def load_index(root: str, options: ReadOptions) -> tuple[Dataset, dict[str, Stamp]]:
    """Return a folder's index, from the cache if that is fresh, and the stamps of the files that it read."""
    folder = Folder(root, options)
    about = json.dumps([__version__, _RULES, root, folder.list_places, options])
    key = hashlib.sha256(about.encode()).hexdigest()[:24]
    path = cache_dir() / "index" / f"{key}.safetensors"
    if cached := _load(path, root):
        return cached
    began = time.time()
    data = read_folder(folder)
    costly = len(data.train) + len(data.val) >= COSTLY_IMAGES or time.time() - began >= COSTLY_SECONDS
    newest = max(stamp[1] for stamp in folder.stamps.values() if stamp) / 1e9
    if costly and abs(began - newest) >= SETTLE_SECONDS:
        try:
            _save(path, data, folder.stamps)
        except (OSError, SafetensorError) as error:
            log.warning(
                "Cannot keep the data's index (%s). Set HVDTRAIN_CACHE_DIR to a writable folder.", error
            )
    return data, folder.stamps


def _save(path: Path, data: Dataset, stamps: dict[str, Stamp]) -> None:
    about: dict[str, object] = {"format": data.format, "classes": data.classes, "notes": data.notes}
    about |= {"val_is_test": data.val_is_test, "stamps": stamps}
    arrays: dict[str, np.ndarray] = {}
    if data.val_with_copies:
        arrays["val.kept"] = np.isin(data.val_with_copies.rows, data.val.rows)
    for split, examples in (("train", data.train), ("val", data.val_with_copies or data.val)):
        assert isinstance(examples.store, Files)
        about[split] = examples.store.archives
        arrays |= {f"{split}.labels": examples.labels, f"{split}.rows": examples.rows}
        for name in _ARRAYS:
            arrays[f"{split}.{name}"] = getattr(examples.store, name)[: None if len(examples) else 0]
    arrays["about"] = np.frombuffer(json.dumps(about).encode(), np.uint8)
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        save_file(arrays, Path(scratch, path.name))
        os.replace(Path(scratch, path.name), path)


def _load(path: Path, root: str) -> tuple[Dataset, dict[str, Stamp]] | None:
    try:
        # With mmap, the file would count towards the rank's memory as well as the arrays copied from it.
        with safe_open(path, "numpy", backend="pread") as file:
            about = json.loads(file.get_tensor("about").tobytes())
            stamps = {name: stamp and tuple(stamp) for name, stamp in about["stamps"].items()}
            if not unchanged(root, stamps):
                return None
            splits = []
            for split in ("train", "val"):
                names, ends, spans = (file.get_tensor(f"{split}.{name}") for name in _ARRAYS)
                files = Files(root, names, ends, spans, tuple(about[split]))
                rows, labels = (file.get_tensor(f"{split}.{name}") for name in ("rows", "labels"))
                splits.append(Examples(files, rows, labels))
            kept = file.get_tensor("val.kept") if "val.kept" in set(file.keys()) else None
    except (OSError, SafetensorError, ValueError):
        return None
    train, val = splits
    data = Dataset(about["format"], tuple(about["classes"]), train, val, notes=tuple(about["notes"]))
    data = replace(data, val_is_test=about["val_is_test"])
    return (data if kept is None else replace(data, val=val.select(kept), val_with_copies=val)), stamps
