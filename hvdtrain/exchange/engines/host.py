"""The mpi engine's exchange of buckets, on NumPy arrays: `start` each one, then `finish`."""

import time
import weakref
from concurrent.futures import Future
from typing import TYPE_CHECKING

import numpy as np

from hvdtrain.exchange.codecs import Format
from hvdtrain.exchange.engines.channel import Channel, Network
from hvdtrain.exchange.engines.meter import Meter
from hvdtrain.exchange.layout import ALIGNMENT, Bucket, Layout
from hvdtrain.exchange.ring import ring_allreduce

if TYPE_CHECKING:
    from hvdtrain.exchange.engines.routes import StripedRoute


def aligned_zeros(size: int) -> np.ndarray:
    padded = np.zeros(size + ALIGNMENT, np.float32)
    skip = -(padded.ctypes.data // padded.itemsize) % ALIGNMENT
    return padded[skip : skip + size]


class HostExchange:
    def __init__(self, network: Network, layout: Layout, wire: Format | None, meter: Meter) -> None:
        self._network, self._layout, self._meter = network, layout, meter
        self._feedback = wire is not None and wire.feedback
        self._rings = [
            Channel(network, network.world.ring, network.new_tag(), meter, bucket.index)
            for bucket in layout.buckets
        ]
        self._routes: dict[int, StripedRoute] = {}
        self.residual = aligned_zeros(layout.size if wire else 0)
        if wire:
            # Importing Numba takes a second and 100 MB, which an fp32 run need not pay.
            from hvdtrain.exchange.codecs.compiled import Codec
            from hvdtrain.exchange.engines import routes

            codec = Codec(wire)
            self._routes = {
                bucket.index: routes.StripedRoute(network, meter, bucket, codec, self.residual[bucket.span])
                for bucket in layout.buckets
                if bucket.coded
            }
        self._sums = aligned_zeros(layout.size)
        self._lent: weakref.ref[np.ndarray] | None = None
        self._started: list[Future] = []

    def start(self, bucket: Bucket, source: np.ndarray, *, exact: bool = False) -> None:
        """Return at once. `source` is read in the background, and must not change before `finish`."""
        if self._lent and self._lent() is not None:
            self._sums = aligned_zeros(self._layout.size)  # the caller still holds the last step's sums
        self._lent = None
        out = self._sums[bucket.span]
        if bucket.coded and not exact:
            journey = self._routes[bucket.index].sum(source, out)
        else:
            journey = ring_allreduce(self._rings[bucket.index], source, out, bucket.checked)
        self._started.append(self._network.poller.start(journey))

    def finish(self) -> tuple[np.ndarray, bool]:
        """Return all sums, at the layout's homes, and whether they are finite.

        The array's memory is used again once the caller has dropped it, and not before.
        """
        began = time.perf_counter()
        started, self._started = self._started, []
        finite = all(self._network.wait(started))
        self._meter.wait_seconds += time.perf_counter() - began
        for source, target in self._layout.moves:
            self._sums[target] = self._sums[source]
        if self._feedback and not finite:
            self.residual.fill(0)
        # Slices of an array made from a buffer keep that array alive, so one weak reference sees them all.
        sums = np.frombuffer(self._sums.data, np.float32)
        self._lent = weakref.ref(sums)
        return sums, finite

    def load_residual(self, residual: np.ndarray) -> None:
        self.residual[:] = residual
        for route in self._routes.values():
            route.restored = True
