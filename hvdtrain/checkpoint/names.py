"""Which files in a folder of checkpoints are hvdtrain's. Users keep theirs there too, and those must stay."""

import json
import re
from contextlib import suppress
from pathlib import Path

from hvdtrain.checkpoint.files import with_retries

MANIFEST, FROZEN = "manifest.json", "frozen"

#: A step's number is padded to eight digits, so `step-100` is someone else's.
STEP = r"step-(\d{8}|[1-9]\d{8,})"
RANK_FILE = rf"rank-\d+/{STEP}\.safetensors"
FROZEN_FILE = rf"{FROZEN}/[0-9a-f]{{64}}\.safetensors"
_TENSORS = r"(shared|rank-\d+)\.safetensors"
_IN_A_STEP = rf"{_TENSORS}|{re.escape(MANIFEST)}"
#: The path of any file that hvdtrain keeps in `checkpoints/`, relative to that folder.
STORED_FILE = re.compile(rf"(fit-\d+/)?({STEP}(\.damaged)?/({_IN_A_STEP})|{RANK_FILE})|{FROZEN_FILE}")


def own_files(step_folder: Path) -> list[Path]:
    """Return the files of the checkpoint in this folder, the manifest first, or none if it holds none.

    A damaged checkpoint counts: it is known by a tensor file or by its manifest, whichever is left.
    """
    try:
        paths = with_retries(lambda: sorted(step_folder.iterdir()))
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError:  # It may be a checkpoint, so reading it must report the error.
        return [step_folder / MANIFEST]
    named = [path for path in paths if re.fullmatch(_IN_A_STEP, path.name)]
    has_tensors = any(path.name != MANIFEST for path in named)
    return named if has_tensors or (named and _is_our_manifest(named[0])) else []


def _is_our_manifest(path: Path) -> bool:
    with suppress(OSError, ValueError, AttributeError):
        return {"format_version", "parts", "sha256"} <= json.loads(path.read_bytes()).keys()
    return False
