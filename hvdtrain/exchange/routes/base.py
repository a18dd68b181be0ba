"""What `Exchange` asks of a route."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hvdtrain.exchange.formats import WireFormat
from hvdtrain.exchange.layout import Bucket
from hvdtrain.exchange.meter import Meter
from hvdtrain.exchange.transport.channel import Channel, Transport


@dataclass
class Route(ABC):
    """The pattern of messages by which the ranks sum one bucket."""

    transport: Transport
    bucket: Bucket
    wire: WireFormat
    residual: np.ndarray
    meter: Meter
    residual_was_loaded: bool = False

    def __post_init__(self) -> None:
        self._tag = self.transport.new_tag()

    def channel(self, members: Sequence[int]) -> Channel:
        return Channel(self.transport, members, self._tag, self.meter, self.bucket.index)

    @abstractmethod
    async def sum(self, source: np.ndarray, out: np.ndarray) -> bool:
        """Write the same bits to `out` on every rank, and return whether they are finite."""
