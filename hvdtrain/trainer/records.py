"""The records that training emits, and the listener that receives them."""

from dataclasses import dataclass
from typing import Any

from hvdtrain.checkpoint import RunFolder


@dataclass(frozen=True, kw_only=True)
class Started:
    folder: RunFolder
    #: The contents of config.json.
    config: dict[str, Any]
    #: The steps already taken. Anything that was recorded after them was not saved, and will be done again.
    step: int
    #: The step of the last evaluation that the checkpoint knows of.
    evaluated_step: int
    #: None where the data's length is unknown.
    total_steps: int | None


@dataclass(frozen=True, kw_only=True)
class Step:
    step: int
    epoch: int
    learning_rate: float
    step_seconds: float
    images_per_second: float
    bytes_sent: int
    seconds: float
    #: The loss, and whatever else the step measures.
    scores: dict[str, float]


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    step: int
    epoch: float
    seconds: float
    #: Named `train_...` over the epoch's steps so far, and `val_...` over the validation data.
    scores: dict[str, float]


@dataclass(kw_only=True)
class TimeSpent:
    """Where one rank's time went, from its last such record up to `step`."""

    step: int = 0
    rank: int
    host: str
    input_seconds: float = 0.0
    compute_seconds: float = 0.0
    exchange_seconds: float = 0.0


@dataclass(frozen=True)
class Span:
    """Something that a rank did, in seconds on rank 0's clock."""

    rank: int
    lane: str
    name: str
    start: float
    end: float


class Listener:
    """Receives the events of a run, on rank 0. Override the methods that you need."""

    def started(self, run: Started) -> None: ...

    def stepped(self, step: Step) -> None: ...

    def timed(self, ranks: list[TimeSpent]) -> None: ...

    def evaluated(self, evaluation: Evaluation) -> None: ...

    def on_confusions(self, record: dict[str, Any]) -> None: ...

    def traced(self, spans: list[Span]) -> None: ...

    def ended(self, summary: dict[str, Any]) -> None: ...

    def failed(self, error: BaseException) -> None:
        """The run has ended with an error, which a script may catch. It may not have started."""
