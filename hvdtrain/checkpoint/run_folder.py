"""The run folder: its names, its lock, and moving an old run aside."""

import json
import logging
import shutil
import tempfile
from pathlib import Path
from typing import Any

from hvdtrain.checkpoint.files import file_checksum, unused_name, write_json
from hvdtrain.checkpoint.lease import Lease
from hvdtrain.checkpoint.store import Store
from hvdtrain.errors import InputError
from hvdtrain.locks import is_locked

log = logging.getLogger(__name__)


class RunFolder:
    def __init__(self, path: str | Path, option: str = "--output-dir") -> None:
        """`option` is the flag or argument that names the folder, for messages."""
        self.path, self._option = Path(path), option
        self.config = self.path / "config.json"
        self.metrics = self.path / "metrics.csv"
        self.epochs = self.path / "epochs.csv"
        self.times = self.path / "times.csv"
        self.model = self.path / "model.keras"
        #: If the user wrote `model`, the final model goes to `other_model`. A stored checksum tells who wrote
        #: it.
        self.other_model, self._model_checksum = self.path / "model-final.keras", self.path / ".model.sha256"
        #: The final weights go here if Keras cannot save the whole model.
        self.weights = self.path / "model-final.weights.h5"
        self.mistakes = self.path / "mistakes.json"
        self.checkpoints = self.path / "checkpoints"
        #: The earlier versions of files that a rerun of a script has changed.
        self.kept = self.path / "kept"
        self.log_sizes = self.checkpoints / "log-sizes.json"
        self.logs = self.path / "logs"
        self.tensorboard = self.path / "tensorboard"
        self._lock = self.path.absolute() / ".lock"
        self._lease = Lease(self._lock, self.checkpoints.absolute())
        self._config: dict[str, Any] = {}

    @property
    def summary(self) -> Path:
        """The summary's path: summary.json, unless a script has written its own file under that name."""
        usual = self.path / "summary.json"
        is_foreign = _read(usual) and "stop_reason" not in _read(usual) and self.is_ours()
        return self.path / "summary-hvdtrain.json" if is_foreign else usual

    def own_files(self) -> list[Path]:
        return [self.checkpoints, self.tensorboard, self.logs, *self._results()]

    def _results(self) -> list[Path]:
        """The files that a run overwrites. To its folders it only adds, so those may hold the user's too."""
        tables = [self.metrics, self.epochs, self.times, self.mistakes]
        models = [self.model, self.other_model, self.weights, self._model_checksum]
        return [self.summary, *tables, *models, self.config]

    def open_files(self) -> list[Path]:
        """Return the prefixes of the paths that a job holds open while it runs."""
        tables = [self.metrics, self.epochs, self.times]
        return [*tables, self._lock, self.checkpoints, self.tensorboard, self.logs / "rank-"]

    def stored_fits(self) -> list[int]:
        """The numbers of a script's fits that may have checkpoints."""
        numbers = (each.name.removeprefix("fit-") for each in self.checkpoints.glob("fit-*"))
        return sorted([1, *map(int, filter(str.isdecimal, numbers))])

    def place_for_the_model(self) -> Path:
        ours = _read(self._model_checksum).get("sha256")
        return self.other_model if self.model.exists() and file_checksum(self.model) != ours else self.model

    def claim_the_model(self) -> None:
        """Record that hvdtrain wrote `model`, and may therefore replace it."""
        if self.model.exists():
            write_json(self._model_checksum, {"sha256": file_checksum(self.model)})

    def checkpoints_of(self, fit: int) -> Path:
        """Each fit of a script has its own folder of checkpoints."""
        return self.checkpoints / (f"fit-{fit}" if fit > 1 else "")

    def lock(self) -> None:
        """Create the folder and lock it. The kernel unlocks it when this process ends, however it ends."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.path).close()
            self._lease.take()
        except BlockingIOError:
            raise InputError(
                f"another job is using the run folder {self.path}: wait, or give another {self._option}"
            ) from None
        except OSError as error:
            reason = "it is a file" if self.path.is_file() else error.strerror
            raise InputError(f"cannot write to {self._option} {self.path}: {reason}") from None

    def close(self) -> None:
        """Release the lock, if this process holds it."""
        self._lease.release()

    def scratch(self) -> Path:
        """Return the folder in which checkpoints are assembled. Raise if another job has taken over."""
        if not self._lease.is_intact():
            log.warning("%s was deleted during the run, with its checkpoints. Making it again", self.path)
            self.lock()
            if self._config:
                write_json(self.config, self._config)
        return self._lease.scratch

    def write_config(self, config: dict[str, Any]) -> None:
        self.scratch()
        self._config = config
        write_json(self.config, config)

    def write_summary(self, summary: dict[str, Any]) -> None:
        self.scratch()
        write_json(self.summary, summary)

    def in_use(self) -> bool:
        return is_locked(self._lock)

    def is_ours(self) -> bool:
        """Whether hvdtrain wrote the folder's config."""
        return "hvdtrain" in self.read_config().get("versions", {})

    def read_config(self) -> dict[str, Any]:
        return _read(self.config)

    def read_summary(self) -> dict[str, Any]:
        """Return the summary, which is empty if the run has not ended."""
        return _read(self.summary)

    def holds_foreign_files(self) -> bool:
        """Whether a run here would overwrite results that hvdtrain did not write."""
        if not self.read_config() and Store(self.checkpoints).newest_info().get("settings"):
            return False  # Only the config is lost.
        return not self.is_ours() and any(path.exists() for path in self._results())

    def move_aside(self) -> Path | None:
        """Move the run's own files to `NAME.old-N`. The lock and the user's other files stay."""
        self._lease.clear()
        try:
            return self._move_aside()
        finally:
            self._lease.scratch.mkdir(parents=True, exist_ok=True)

    def _move_aside(self) -> Path | None:
        present = [path for path in self.own_files() if path.exists()]
        if not present:
            return None
        aside = Path(unused_name(self.path.resolve()))
        try:
            aside.mkdir()
            for path in present:
                shutil.move(path, aside)
        except OSError as error:
            raise InputError(f"cannot move the old run to {aside}: {error.strerror}") from None
        return aside


def _read(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return content if isinstance(content, dict) else {}
