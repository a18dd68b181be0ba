"""How long each log was when a fit began to write to it. It counts until a checkpoint holds the log."""

import json
from contextlib import suppress
from pathlib import Path

from hvdtrain.checkpoint.files import write_json


class LogSizes:
    def __init__(self, file: Path) -> None:
        self._file = file
        #: By a fit's number and a log's path.
        self._sizes: dict[str, dict[str, int]] = {}
        with suppress(OSError, ValueError):
            self._sizes = json.loads(file.read_bytes())

    def of(self, fit: int) -> dict[Path, int]:
        return {Path(name): size for name, size in self._sizes.get(str(fit), {}).items()}

    def note(self, fit: int, path: Path) -> None:
        if str(path) not in (sizes := self._sizes.setdefault(str(fit), {})):
            sizes[str(path)] = path.stat().st_size if path.is_file() else 0
            write_json(self._file, self._sizes)

    def replace(self, fit: int, sizes: dict[Path, int]) -> None:
        if sizes != self.of(fit):
            self._sizes[str(fit)] = {str(path): size for path, size in sizes.items()}
            write_json(self._file, self._sizes)

    def clear(self) -> None:
        self._sizes.clear()
