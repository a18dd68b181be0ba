"""Sum buckets over the ranks in the background: `start` gives a handle, and `handle.wait` the sum."""

import time
import weakref
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hvdtrain.exchange.formats import FP32, WireFormat
from hvdtrain.exchange.layout import Bucket, Layout, aligned_zeros
from hvdtrain.exchange.meter import Meter
from hvdtrain.exchange.routes import ROUTES, Route
from hvdtrain.exchange.transport.channel import Transport


class Sum(NamedTuple):
    """A sum over all ranks.

    Both fields are the same on every rank. Ignore `values` unless `finite` is true.
    """

    values: np.ndarray
    finite: bool


@dataclass
class Handle:
    """One bucket's sum, under way. It stays valid for as long as it is held, over any number of steps."""

    transport: Transport
    future: Future
    bucket: Bucket
    #: The array that receives the sums of all of this step's buckets.
    output: np.ndarray

    def wait(self) -> Sum:
        return Sum(self.output[self.bucket.span], self.transport.wait(self.future))


class Exchange:
    """Sums the buckets of one layout, and owns their routes, buffers and residual.

    The residual is what compression has left out so far. It is added to the next step's values, which is
    called error feedback. All ranks must create their exchanges in the same order.
    """

    def __init__(self, transport: Transport, layout: Layout, wire: WireFormat, meter: Meter) -> None:
        self._transport, self._layout, self._wire, self._meter = transport, layout, wire, meter
        self.residual = aligned_zeros(layout.size if wire.compressed else 0)
        ranks = len(transport.hosts)
        self._routes: dict[tuple[int, WireFormat], Route] = {}
        for bucket in layout.buckets:
            for form in (FP32, wire) if bucket.coded else (FP32,):
                route = next(each for each, suits in ROUTES.items() if suits(form, bucket.size, ranks))
                residual = self.residual[bucket.span]
                self._routes[bucket.index, form] = route(transport, bucket, form, residual, meter)
        self._memory = aligned_zeros(layout.size)
        self._output: weakref.ref[np.ndarray] | None = None
        self._written: set[int] = set()
        self._latest: dict[int, Future] = {}

    def start(
        self, bucket: Bucket, source: np.ndarray, *, uncompressed: bool = False, background: bool = True
    ) -> Handle:
        """Begin a bucket's sum. `source` is read in the background, and must not change until it is done."""
        if (earlier := self._latest.get(bucket.index)) and not earlier.done():
            self._transport.wait(earlier)  # It is still using this bucket's buffers and residual.
        output = self._output_for(bucket)
        route = self._routes[bucket.index, self._wire if bucket.coded and not uncompressed else FP32]
        work = route.sum(source, self._memory[bucket.span])
        self._latest[bucket.index] = self._transport.start(work, background=background)
        return Handle(self._transport, self._latest[bucket.index], bucket, output)

    def finish(self, handles: Sequence[Handle]) -> Sum:
        """Wait for all buckets of one step. In the result, each tensor lies whole at the layout's offset."""
        began, output = time.perf_counter(), handles[0].output
        finite = all([handle.wait().finite for handle in handles])
        self._meter.add_wait(time.perf_counter() - began)
        for source, target in self._layout.copies:
            output[target] = output[source]
        if self._wire.feedback and not finite:
            self.residual.fill(0)
        return Sum(output, finite)

    def load_residual(self, residual: np.ndarray) -> None:
        self.residual[:] = residual
        for route in self._routes.values():
            route.residual_was_loaded = True

    def _output_for(self, bucket: Bucket) -> np.ndarray:
        """Reuse the last step's memory, unless a handle or a caller still holds its sums."""
        output = self._output() if self._output else None
        if output is not None and bucket.index in self._written:
            output, self._memory = None, aligned_zeros(self._layout.size)
        if output is None:
            # Views of an array made from a buffer keep that array alive, so one weak reference sees them all.
            output = np.frombuffer(self._memory.data, np.float32)
            self._output, self._written = weakref.ref(output), set()
        self._written.add(bucket.index)
        return output
