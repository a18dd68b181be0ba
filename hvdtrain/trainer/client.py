"""What the loop asks of a command or a script."""

from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from hvdtrain.checkpoint import State
from hvdtrain.exchange.meter import Meter

if TYPE_CHECKING:
    import keras

    from hvdtrain.parallel.replica import Replica


@dataclass
class Position:
    """How far a run has come. It is the same on all ranks, except for `seconds` and `bytes_sent`."""

    step: int = 0
    examples: int = 0
    #: The number of finished epochs, and the progress in the next: examples for a command, batches for a
    #: script.
    epoch: int = 0
    consumed: int = 0
    #: The time spent in steps, not counting evaluations and saves.
    seconds: float = 0.0
    #: The last value of rank 0's `seconds` that all ranks received. They use it to agree on what is due.
    clock: float = 0.0
    bytes_sent: int = 0
    evaluated_step: int = 0
    #: The score of the last evaluation, and the highest score so far.
    score: float | None = None
    best_score: float | None = None

    @property
    def current_score(self) -> float | None:
        return self.score if self.evaluated_step == self.step else None


class Report(NamedTuple):
    """What is known only once a step has run."""

    scores: dict[str, float]
    #: Whether a signal has reached any rank, and rank 0's `seconds`. All ranks get both in the same step.
    interrupted: bool
    clock: float


class StepResult(NamedTuple):
    """The result of one call of the step function, which may take several `steps`."""

    steps: int
    examples: int
    rate: float
    input_seconds: float
    #: If the step is still running on the device, a function that waits for it. The loop calls that after
    #: it has queued the next step, or before it saves or evaluates.
    report: Report | Callable[[], Report]


class Evaluated(NamedTuple):
    epoch: float
    scores: dict[str, float]
    #: The score by which the best checkpoint is chosen. Higher is better.
    score: float | None
    interrupted: bool = False


class Snapshot(NamedTuple):
    state: State
    #: The client's own entries in the manifest.
    info: dict[str, Any]


class Stepping(Protocol):
    """The part of a client that a benchmark needs too."""

    replica: "Replica"

    @property
    def position(self) -> Position: ...

    def step(self, batch: Any) -> StepResult | None:
        """Train on the batch and advance `position.consumed`. Return None if the data have ended."""

    def meters(self) -> list[Meter]:
        """Return the meters of all the exchanges that a step waits for."""


class Client(Stepping, Protocol):
    """What `Loop` needs from a command or a script. Every method is called on all ranks together."""

    #: False where the evaluation changes the state, as a script's callbacks do.
    saves_before_evaluating: bool

    def batches(self) -> Generator[Any, None, None]:
        """Yield the argument of `step` for each step until the next evaluation."""

    def evaluate(self) -> Evaluated | None:
        """Evaluate the model, or return None if no evaluation is due."""

    def stop_reason(self) -> str | None: ...

    def check_replicas(self) -> None: ...

    def check_finite(self) -> None:
        """Raise `Diverged` if the state is not fit to be saved."""

    def layout(self) -> dict[str, Any]:
        """Describe the setup, such as the ranks and the engine, that a rank's own state is valid for."""

    def snapshot(self) -> Snapshot: ...

    def describe(self) -> dict[str, Any]:
        """Return the description of the run that goes into config.json and each checkpoint."""

    def final_model(self) -> "keras.Model":
        """Return the model to export at the end of the run."""

    def summarize(self) -> dict[str, Any]:
        """The client's own entries in summary.json."""
