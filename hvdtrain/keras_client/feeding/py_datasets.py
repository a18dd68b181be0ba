"""Has the ranks build a PyDataset's batches in turn, each from a copy of the object.

A copy must give the batches that the original would. So the workers first build one batch that rank 0 builds
too. A later batch is accepted only if building it changed nothing, and the files that it read match rank 0's.
"""

import hashlib
import io
import itertools
import os
import pickle
import random
import threading
import time
import zlib
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import cloudpickle
import keras
import numpy as np

from hvdtrain.cluster.world import name_ranks
from hvdtrain.job import Job
from hvdtrain.keras_client.batches import fingerprint
from hvdtrain.keras_client.feeding import files
from hvdtrain.keras_client.python_random import has_led_to_pythons_state
from hvdtrain.patches import compat, table
from hvdtrain.workers.errands import Answer, ErrandFailed
from hvdtrain.workers.script_code import LIBRARIES, pickled_by_value

#: A batch that takes less time to build is not worth sending between ranks.
_LEAST_SECONDS = 0.004
#: The limit on the size of the object's arrays, since every worker holds a copy of them.
_MOST_BYTES = 1 << 28
#: How many batches each worker is asked for in advance.
_BATCHES_AHEAD = 2
#: The object is sent again whenever the script changes it. Rank 0 stops sharing the work once this many
#: copies have gone out of date within a few batches.
_MOST_STALE_COPIES = 3
#: A copy of Python's generator from before the script began, or from when it was last found to be unseeded.
_unseeded = random.Random()
_unseeded.setstate(random.getstate())


class _CannotShare(Exception):
    """Says why rank 0 must build the batches."""


class _Copy(NamedTuple):
    """An object as it is pickled. Its large arrays are kept apart, and are not copied."""

    pickled: bytes
    arrays: list[pickle.PickleBuffer]

    @staticmethod
    def of(thing: Any) -> "_Copy":
        arrays: list[pickle.PickleBuffer] = []
        try:
            with pickled_by_value():
                _Pickler(file := io.BytesIO(), 5, arrays.append).dump(thing)
        except (TypeError, AttributeError, ValueError, RuntimeError, pickle.PicklingError) as error:
            raise _CannotShare(f"it cannot be pickled ({error})") from None
        return _Copy(file.getvalue(), arrays)

    def digest(self) -> tuple:
        """Return a checksum. It is taken after every batch, so it only samples the large arrays."""
        samples = fingerprint([np.frombuffer(each.raw(), np.uint8) for each in self.arrays])
        return zlib.crc32(self.pickled), samples


class _Pickler(cloudpickle.Pickler):
    _bytes = 0

    def reducer_override(self, thing: Any) -> Any:
        self._bytes += thing.nbytes if isinstance(thing, np.ndarray) else 0
        if self._bytes > _MOST_BYTES:
            raise _CannotShare(f"it holds over {_MOST_BYTES >> 20} MB of arrays")
        return super().reducer_override(thing)


class RoundRobinBuilder:
    """Rank 0's side of the work. Create it in the main thread; tf.data calls `batches` in another."""

    _keys = itertools.count()

    def __init__(self, job: Job, dataset: keras.utils.PyDataset) -> None:
        assert job.workers
        self._world, self._dataset, self._errands, self._key = (
            job.world,
            dataset,
            job.workers.errands,
            next(self._keys),
        )
        self._link_speed = job.workers.link_speed if job.workers.rows.spans_hosts else float("inf")
        #: Why rank 0 builds all the batches, if it must.
        self.fallback_reason = ""
        #: Rank 0's shortest time for a batch, how many it has built, and the bytes in the last one.
        self._seconds, self._built, self._bytes = float("inf"), 0, 0
        self._stale_copies = 0
        #: The hashes of the arrays that the workers hold.
        self._sent: set[bytes] = set()

    def __del__(self) -> None:
        for rank in range(1, self._world.size) if self._sent else ():
            self._errands.tell(rank, _forget, self._key)

    def batches(self, order: Iterator[int]) -> Iterator[Any]:
        due = deque(itertools.islice(order, 1))
        while due:
            if self._is_worth_sharing():
                try:
                    yield from self._in_turn(due, order)
                except _CannotShare as error:
                    self.fallback_reason = str(error)
            else:
                yield self._build(due.popleft())
            due.extend(itertools.islice(order, 0 if due else 1))

    def _is_worth_sharing(self) -> bool:
        is_slow = self._seconds > max(_LEAST_SECONDS, self._bytes / self._link_speed)
        return self._built > 1 and is_slow and not self.fallback_reason

    def _build(self, index: int) -> Any:
        began, batch = time.perf_counter(), self._dataset[index]
        self._seconds, self._built = min(self._seconds, time.perf_counter() - began), self._built + 1
        self._bytes = sum(getattr(each, "nbytes", 0) for each in keras.tree.flatten(batch))
        return batch

    def _in_turn(self, due: deque[int], order: Iterator[int]) -> Iterator[Any]:
        """Yield batches until the indices end or the script changes the object. `due` keeps the rest."""
        size, (digest, first, problem) = self._world.size, self._try(due[0])
        due.popleft()
        yield first
        if problem:
            raise _CannotShare(problem)
        ranks, answers, count = itertools.cycle([*range(1, size), 0]), deque[Answer | None](), 0
        while True:
            due.extend(itertools.islice(order, max(0, _BATCHES_AHEAD * size - len(due))))
            for index in list(due)[len(answers) :]:
                rank = next(ranks)
                answers.append(self._errands.ask(rank, _build, self._key, index) if rank else None)
            if not due:
                return
            answer, count = answers.popleft(), count + 1
            batch = _checked(answer) if answer else self._build(due[0])
            due.popleft()
            yield batch
            if not answer and _Copy.of(self._dataset).digest() != digest:
                self._stale_copies += count < 2 * _BATCHES_AHEAD * size
                if self._stale_copies >= _MOST_STALE_COPIES:
                    raise _CannotShare("the script keeps changing it")
                return

    def _try(self, index: int) -> tuple[tuple, Any, str]:
        """Send the copies, and have every rank build the same batch as a trial.

        Return the object's digest, rank 0's batch, and why the workers' batches cannot be used, if so.
        """
        began, sent = time.perf_counter(), _Copy.of(self._dataset)
        digest, states = sent.digest(), _random_states()
        if time.perf_counter() - began > self._seconds / 2 + _LEAST_SECONDS and self._sent:
            raise _CannotShare("pickling it takes too long, compared with building a batch")
        hashes = [hashlib.sha1(each, usedforsecurity=False).digest() for each in sent.arrays]
        arrays = {
            key: None if key in self._sent else each for key, each in zip(hashes, sent.arrays, strict=True)
        }
        self._sent, ranks = {b"", *hashes}, range(1, self._world.size)
        given = self._key, os.getcwd(), sent.pickled, hashes, arrays, states, index
        answers = [self._errands.ask(rank, _load_copy, *given) for rank in ranks]
        batch = self._build(index)
        if _Copy.of(self._dataset).digest() != digest:
            return digest, batch, "building a batch changes the object, or a generator that it holds"
        if pickle.dumps(_random_states()) != pickle.dumps(states) and _is_seeded(states):
            return digest, batch, "its batches draw from a seeded generator, and must do so in order"
        try:
            differing = [
                rank
                for rank, x in zip(ranks, answers, strict=True)
                if _fingerprint_of(_checked(x)) != _fingerprint_of(batch)
            ]
        except _CannotShare as error:
            return digest, batch, str(error)
        problem = (
            f"{name_ranks(differing, self._world.hosts)} builds a different batch from it"
            if differing
            else ""
        )
        return digest, batch, problem


def _checked(answer: Answer) -> Any:
    try:
        batch, stamps = answer.result()
    except ErrandFailed as error:
        raise _CannotShare(f"a worker cannot build its batches ({error})") from None
    if path := files.first_difference(stamps):
        raise _CannotShare(f"a worker has another version of {path}")
    return batch


def _fingerprint_of(batch: Any) -> Any:
    return fingerprint(
        [
            np.asarray(each) if isinstance(each, np.generic | str) else each
            for each in keras.tree.flatten(batch)
        ]
    )


def _random_states() -> tuple:
    return random.getstate(), np.random.get_state(legacy=False)


def _is_seeded(before: tuple) -> bool:
    """Whether the batch's random numbers came from a seeded generator. `before` has the earlier states."""
    if compat.global_seed() is not None or (
        random.getstate() != before[0] and not has_led_to_pythons_state(_unseeded)
    ):
        return True
    # `np.random.seed` discards the generator's seed sequence, so a missing one shows that it was called.
    return np.random.get_bit_generator().seed_seq is None  # type: ignore[attr-defined]


# The rest runs on a worker.


class _WorkerCopy(NamedTuple):
    dataset: Any
    digest: tuple
    arrays: dict[bytes, Any]


_worker_copies: dict[int, _WorkerCopy] = {}
#: While a thread builds a batch, `paths` collects the files that it opens.
_building = threading.local()
#: Python's audit events for the other ways in which a batch may change something outside the process.
_CHANGES = frozenset({"os.system", "os.remove", "os.rename", "os.mkdir", "os.posix_spawn", "os.fork"})


def _load_copy(
    key: int,
    folder: str,
    pickled: bytes,
    hashes: list[bytes],
    arrays: dict[bytes, Any],
    states: tuple,
    index: int,
) -> tuple[Any, list[files.FileStamp]]:
    """Take a copy of the object, and build one batch with rank 0's random numbers."""
    table.add_audit_hook(_audit)
    files.enter(folder)
    arrays = {
        name: _worker_copies[key].arrays[name] if each is None else each for name, each in arrays.items()
    }
    # Two arrays that are equal now may be changed separately later, so each needs its own buffer.
    buffers = [bytearray(arrays[x]) if x in hashes[:i] else arrays[x] for i, x in enumerate(hashes)]
    dataset = pickle.loads(pickled, buffers=buffers)
    _worker_copies[key] = _WorkerCopy(dataset, _Copy.of(dataset).digest(), arrays)
    random.setstate(states[0])
    np.random.set_state(states[1])
    try:
        return _build(key, index)
    finally:
        random.seed()
        np.random.seed()


def _build(key: int, index: int) -> tuple[Any, list[files.FileStamp]]:
    dataset, digest, _ = _worker_copies[key]
    _building.paths = paths = set[str]()
    try:
        batch = dataset[index]
    finally:
        _building.paths = None
    if _Copy.of(dataset).digest() != digest:
        raise RuntimeError("building a batch changes the object")
    return batch, files.stamps_of(os.getcwd(), paths)


def _audit(event: str, arguments: tuple) -> None:
    """Record the files that a batch reads, and refuse side effects, which must happen on rank 0."""
    if (paths := getattr(_building, "paths", None)) is None:
        return
    if event == "open" and isinstance(arguments[0], str | bytes | os.PathLike):
        path = os.fsdecode(arguments[0])
        if path.startswith((*LIBRARIES, "/dev/", "/proc/", "/sys/")):
            return
        if arguments[2] & (os.O_WRONLY | os.O_RDWR):
            raise RuntimeError(f"building a batch writes to {path}")
        paths.add(path)
    elif event.startswith(("subprocess.", "sqlite3.connect", "shutil.")) or event in _CHANGES:
        raise RuntimeError(f"building a batch calls {event}")


def _forget(key: int) -> None:
    _worker_copies.pop(key, None)
