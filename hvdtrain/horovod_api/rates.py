"""Horovod's learning-rate callbacks."""

from collections.abc import Callable

from hvdtrain import job as jobs
from hvdtrain.horovod_api.fit_callbacks import Callback, Logs
from hvdtrain.patches import fit_internals, optimizer_internals
from hvdtrain.updates.optimizer import innermost


class LearningRateScheduleCallback(Callback):
    """Sets the rate to `initial_lr * multiplier(epoch)` from `start_epoch` until before `end_epoch`.

    A constant `multiplier` means `multiplier ** (epoch - start_epoch)`. Without `staircase` the rate
    changes at every step, and `epoch` is fractional.
    """

    def __init__(
        self,
        initial_lr: float,
        multiplier: float | Callable[[float], float],
        start_epoch: float = 0,
        end_epoch: float | None = None,
        staircase: bool = True,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
    ) -> None:
        super().__init__()
        if initial_lr is None:
            raise ValueError("initial_lr is required")
        self.initial_lr = float(initial_lr)
        self.multiplier = multiplier if callable(multiplier) else lambda at: multiplier ** (at - start_epoch)
        self.start_epoch, self.end_epoch = start_epoch, end_epoch
        self.staircase, self.momentum_correction = staircase, momentum_correction
        self.steps_per_epoch = steps_per_epoch
        self._steps = 1
        self._epoch = 0

    def on_train_begin(self, logs: Logs = None) -> None:
        name = type(self).__name__
        if callable(optimizer_internals.given_rate(innermost(self.model.optimizer))):
            raise ValueError(
                f"{name} sets the rate, so give the optimizer a number as its rate, not a schedule"
            )
        if not self.staircase:
            self._steps = self.steps_per_epoch or self.params.get("steps")
            if not self._steps:
                raise ValueError(f"the length of the data is unknown: give steps_per_epoch to {name}")

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._epoch = epoch

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        over = self.end_epoch is not None and self._epoch >= self.end_epoch
        if self._epoch >= self.start_epoch and not over and (batch == 0 or not self.staircase):
            self._set_rate(self.initial_lr * self.multiplier(self._epoch + batch / self._steps))

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if logs is not None:
            logs["lr"] = self._rate()

    def _rate(self) -> float:
        return float(self.model.optimizer.learning_rate)

    def _set_rate(self, rate: float) -> None:
        optimizer, old = innermost(self.model.optimizer), self._rate()
        optimizer.learning_rate = rate
        # The velocity includes the learning rate as a factor, so it must be rescaled when the rate changes
        # (Goyal et al., 2017).
        if (
            self.momentum_correction
            and optimizer_internals.has_state(optimizer)
            and old not in (0, self._rate())
        ):
            for velocity in optimizer_internals.velocities(optimizer):
                if velocity is not None:
                    velocity.assign(velocity * (self._rate() / old))


class LearningRateWarmupCallback(LearningRateScheduleCallback):
    """Ramps the rate from `initial_lr / size()` up to `initial_lr`, the rate scaled for all ranks."""

    def __init__(
        self,
        initial_lr: float,
        warmup_epochs: float = 5,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
        verbose: int = 0,
    ) -> None:
        super().__init__(
            initial_lr, self._ramp, 0, warmup_epochs, False, momentum_correction, steps_per_epoch
        )
        self.warmup_epochs, self.verbose = warmup_epochs, verbose

    def _ramp(self, epoch: float) -> float:
        # Measure progress at the end of the steps about to run, so that the warm-up's last step gets the full
        # rate.
        done = min(1.0, (epoch + fit_internals.steps_per_call(self.model) / self._steps) / self.warmup_epochs)
        return (1 + done * (jobs.size() - 1)) / jobs.size()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        super().on_epoch_end(epoch, logs)
        if self.verbose and epoch < self.warmup_epochs <= epoch + 1 and jobs.rank() == 0:
            print(f"\nEpoch {epoch + 1}: finished gradual learning rate warmup to {self._rate():g}.")
