"""The training loop: step, save, evaluate, stop."""

import logging
from contextlib import closing
from typing import Any

from hvdtrain.errors import Diverged, Interrupted
from hvdtrain.trainer.client import Client
from hvdtrain.trainer.records import Evaluation, Listener, Step
from hvdtrain.trainer.run import Run
from hvdtrain.trainer.timing import StepTimer

log = logging.getLogger(__name__)


class Loop:
    """Drives a client's training. Without a `run`, nothing is stored."""

    def __init__(self, client: Client, run: Run | None) -> None:
        self._client, self._run, self._timer = client, run, StepTimer(client)
        self._listener = run.listener if run else Listener()
        #: A signal sets `interrupted` only if there is a run, since otherwise nothing could be resumed.
        self.interrupted = self.evaluation_pending = False
        #: A script goes on training with weights that are not finite, as under `python`, but they are never
        #: saved.
        self.has_diverged = False

    def train(self) -> None:
        """Go on until the client has a reason to stop, or a signal arrives."""
        try:
            self._train()
        except Interrupted:
            self.interrupted = self.evaluation_pending = True
            if self._run and not self._run.has_saved(self._client.position):
                self.save()
        except Diverged:
            if self._run:
                self._run.note_divergence(self._client.position.step or 1)
            raise

    def _train(self) -> None:
        client, run = self._client, self._run
        self.evaluate()  # The run may have been killed between a save and its evaluation.
        while not (client.stop_reason() or self.interrupted):
            with closing(client.batches()) as batches:
                for batch in batches:
                    self.save_if_due()
                    self.step(batch)
                    if self.interrupted:
                        break
            self._record(self._timer.finish())
            pausing = self.interrupted or client.stop_reason() or not client.position.consumed
            if pausing or not client.saves_before_evaluating:
                self._report_time()
            if self.interrupted or (client.saves_before_evaluating and pausing):
                self.save()
            elif client.saves_before_evaluating:
                self.save_if_due()
            if client.stop_reason() or not self.interrupted:
                self.evaluate()
        if run and run.has_lost_its_checkpoint():
            self.save()

    def step(self, batch: Any) -> None:
        if (records := self._timer.step(batch)) is None:
            return
        self._record(records)
        if self._run:
            self._run.checkpoints.check()
            if self._timer.calls == 1:  # The first step fixes a script's batch size, weights and wire format.
                self._run.write_config(self._client)
        # A broadcast may follow the first step and hide a missing exchange, so the check follows the second.
        if self._timer.calls == 2:
            self._client.check_replicas()

    def evaluate(self) -> None:
        client, run, position = self._client, self._run, self._client.position
        if not (result := client.evaluate()):
            return
        self.interrupted |= result.interrupted and run is not None
        position.evaluated_step, position.score = position.step, result.score
        best = position.best_score
        is_best = result.score is not None and (best is None or result.score > best)
        position.best_score = result.score if is_best else best
        self._listener.evaluated(
            Evaluation(step=position.step, epoch=result.epoch, seconds=position.seconds, scores=result.scores)
        )
        if run and run.has_saved(position):
            run.amend(position)
        elif is_best or not position.consumed or client.stop_reason():
            self.save()

    def save_if_due(self) -> None:
        if self._run and not self.has_diverged and self._run.is_due(self._client.position):
            self.save()

    def save(self) -> None:
        self._record(self._timer.finish())
        replica = self._client.replica
        with replica.guard("saving a checkpoint"), replica.world.long_phase("saving"):
            if self._run and not self._is_finite(self._run):
                return
            self._client.check_replicas()
            if self._run:
                self._run.save(self._client)

    def _is_finite(self, run: Run) -> bool:
        try:
            self._client.check_finite()
        except Diverged as error:
            if not run.options.is_script:
                raise
            if not self.has_diverged:
                run.note_divergence(self._client.position.step or 1)
                if run.world.is_chief:
                    log.warning("%s", error)
            self.has_diverged = True
        else:
            self.has_diverged = False
        return not self.has_diverged

    def _record(self, steps: list[Step]) -> None:
        for step in steps:
            self._listener.stepped(step)
            self.interrupted = self._timer.interrupted and self._run is not None

    def _report_time(self) -> None:
        if self._run:
            with self._client.replica.guard("the end of an epoch's steps"):
                self._listener.timed(self._timer.time_spent(self._run.world))
