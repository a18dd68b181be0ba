"""TensorBoard scalars, written as event records, which needs no tensorboard package."""

import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from hvdtrain.checkpoint.files import writing
from hvdtrain.trainer.records import Evaluation, Listener, Started, Step

_SECONDS_BETWEEN_FLUSHES = 10


class TensorBoard(Listener):
    _writer: Any = None

    def started(self, run: Started) -> None:
        import tensorflow as tf

        self._tf, self._flushed = tf, time.time()
        fit = run.config.get("fit_number")
        self._speed = "examples_per_second" if fit else "images_per_second"
        # TensorBoard shows each folder as a run of its own.
        folder = run.folder.tensorboard / (f"fit-{fit}" if fit and fit > 1 else "")
        self._path = folder / f"events.out.tfevents.{time.time():.3f}.{socket.gethostname()}"
        with self._writing():
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._writer = tf.io.TFRecordWriter(str(self._path))
        self._write(file_version="brain.Event:2")
        # This makes TensorBoard drop what an earlier attempt logged after its last checkpoint.
        self._write(step=run.step + 1, session_log={"status": "START"})

    def stepped(self, step: Step) -> None:
        scores = {
            **step.scores,
            "learning_rate": step.learning_rate,
            self._speed: step.images_per_second,
        }
        self._scalars(step.step, {f"train/{name}": x for name, x in scores.items() if name != "skipped"})

    def evaluated(self, evaluation: Evaluation) -> None:
        self._flushed = 0
        scores = {k: x for k, x in evaluation.scores.items() if k.startswith("val_") and k != "val_examples"}
        self._scalars(evaluation.step, {name.replace("_", "/", 1): x for name, x in scores.items()})

    def ended(self, summary: dict[str, Any]) -> None:
        with self._writing():
            self._writer.close()

    def failed(self, error: BaseException) -> None:
        if self._writer:
            with suppress(self._tf.errors.OpError):
                self._writer.close()

    def _scalars(self, step: int, values: dict[str, float]) -> None:
        self._write(
            step=step, summary={"value": [{"tag": tag, "simple_value": x} for tag, x in values.items()]}
        )

    def _write(self, **content: Any) -> None:
        now = time.time()
        with self._writing():
            self._writer.write(self._tf.compat.v1.Event(wall_time=now, **content).SerializeToString())
            if now - self._flushed > _SECONDS_BETWEEN_FLUSHES:
                self._writer.flush()
                self._flushed = now

    @contextmanager
    def _writing(self) -> Iterator[None]:
        with writing(self._path):
            try:
                yield
            except self._tf.errors.OpError as error:
                raise OSError(error.message) from error
