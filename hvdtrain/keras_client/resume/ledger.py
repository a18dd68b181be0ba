"""Finds each fit of a script among those that its run folder holds. Only rank 0 keeps a ledger.

A rerun usually makes the stored fits in their order. A script that manages its own work does not: a tuner
skips its finished trials, and an ensemble its finished members. So a fit takes a stored one's result only if
it has that one's identity, and is otherwise trained under a new number.
"""

import logging
import os
import random
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from hvdtrain import job as jobs
from hvdtrain.checkpoint import RunFolder, Store, cloud
from hvdtrain.keras_client.python_random import has_led_to_pythons_state
from hvdtrain.keras_client.resume import seeds
from hvdtrain.keras_client.resume.identity import WEIGHTS_DIFFER, FitIdentity
from hvdtrain.keras_client.resume.script_files import ScriptFiles
from hvdtrain.masking import masked
from hvdtrain.trainer.client import Position
from hvdtrain.trainer.run import DEFAULT_SECONDS, Run

log = logging.getLogger(__name__)

Info = dict[str, Any]


class StartAgain(BaseException):
    """Has `hvdtrain run` begin the script anew. As with SystemExit, `except Exception` lets it pass."""

    def __init__(self, seed: int) -> None:
        self.seed = seed


@dataclass(frozen=True)
class Choice:
    """What all ranks are told of a fit's place in the folder."""

    number: int
    #: Where the folder's other fits have left the count of steps and seconds.
    start: Position
    #: Whether the folder holds no fit with a higher number.
    is_last: bool = True
    #: The ways in which the fit may differ from the stored one that it goes on with.
    accepted: list[str] = field(default_factory=list)
    #: Whether the stored fit's weights were dropped, so that it must be trained again.
    is_dropped: bool = False
    #: An earlier fit whose weights this one makes needless, and the fit that continued it.
    superseded: tuple[tuple[int, int], ...] = ()
    #: The summary's entries for the other fits.
    outcomes: list[dict[str, Any]] = field(default_factory=list)


class _Finished(NamedTuple):
    number: int
    #: The ids of its model's weights.
    weights: frozenset[str]
    seconds: float


class Ledger:
    def __init__(self, name: str) -> None:
        folder = RunFolder(cloud.readable(name))
        kept = Path("hvdtrain-kept").absolute() if cloud.is_remote(name) else folder.kept
        ours = [folder.path] if cloud.is_remote(name) else folder.open_files()
        self.files = ScriptFiles(
            ours, kept, folder.log_sizes, is_rerun=folder.is_ours() or folder.checkpoints.exists()
        )
        weakref.finalize(self, self.files.close)
        #: Whether a fit has been begun in the folder. Only the first one obeys a restart.
        self.has_begun = False
        #: The newest checkpoint's `info` for each stored fit that this process has not made yet.
        self._unused: dict[int, Info] = {}
        self._taken: list[int] = []
        self._finished: list[_Finished] = []
        self._outcomes: dict[int, dict[str, Any]] = {}
        #: The furthest position of any fit, and that of this process's latest.
        self._total, self._latest, self._highest = Position(), Position(), 0
        self._places: list[Any] = []
        self._has_departed = False
        #: Whether this process has itself given a model other weights than the next stored fit began with.
        self._may_start_elsewhere = False
        self._has_our_seed = True
        #: What lasts when the script starts again: the stored fits that proved to be others than they seemed,
        #: and after how many fits it is to get a fresh seed.
        self._rejected: set[int] = set()
        self._reseeds_after: int | None = None

    def choose(
        self, run: Run, identity: FitIdentity | None, weights: frozenset[str], planned: range
    ) -> Choice:
        """Call this while `run` holds the folder's lock."""
        if not self._taken:
            self._read(run)
        if not self._has_departed:  # Once the script has set a seed of its own, it never returns to ours.
            self._has_our_seed = self._has_our_seed and bool(self._unused) and _has_our_seed()
        in_line = self._taken[-1] + 1 if self._taken else 1
        number, accepted = self._find(identity, in_line, planned)
        if number is None:
            number = self._new_number(run, identity, in_line, planned)
        if number != in_line:
            self._depart(number)
        info = self._unused.pop(number, None)
        if identity and info and WEIGHTS_DIFFER in accepted:
            identity.take_the_start_of(info)
        self._taken.append(number)
        self._highest = max(self._highest, number)
        is_dropped = bool(info and "superseded_by" in info)
        self._may_start_elsewhere |= is_dropped
        self.files.begin_fit(number, is_stored=info is not None, is_in_line=number == in_line)
        start = Position(**info["fit"]["start"]) if info and "start" in info["fit"] else self._start_for(info)
        return Choice(
            number,
            start,
            is_last=number == self._highest,
            accepted=accepted,
            is_dropped=is_dropped,
            superseded=self._superseded(number, weights, max(run.options.keep, 2)),
            outcomes=[each for other, each in self._outcomes.items() if other != number],
        )

    def end_fit(self, position: Position, outcome: dict[str, Any], weights: frozenset[str] | None) -> None:
        """`weights` is None for a fit that has failed."""
        self.files.end_training()
        self._outcomes[outcome["fit"]] = outcome
        self._total = max(self._total, replace(position), key=lambda each: each.step)
        self._latest = replace(position)
        if weights is not None:
            self._finished.append(_Finished(outcome["fit"], weights, outcome["seconds"]))
        if self._reseeds_after == len(self._taken):
            self._depart(seeds.fresh_seed())

    def take_back(self, run: Run) -> None:
        """The fit was interrupted. If the script lives on, as a kernel does, its next fit may resume it."""
        if info := Store(run.folder.checkpoints_of(number := self._taken.pop())).newest_info():
            self._unused[number], self._may_start_elsewhere = info, True

    def reject(self, run: Run, identity: FitIdentity, differences: list[str]) -> BaseException:
        """Return what to raise when a fit proves to be another than the stored one, after it was restored."""
        assert run.found
        script, number = jobs.current().script, run.options.fit
        if identity.is_edited(run.found.info) or not (
            script and script.can_start_again and script.seed is not None
        ):
            return run.refusal(differences)
        self._rejected.add(number)
        log.warning(
            "this is not the stored fit %d, as %s. The script starts again", number, masked(differences[0])
        )
        return self._start_again(script.seed)

    def _read(self, run: Run) -> None:
        if run.options.restart:
            self.files.forget_the_earlier_run()
        numbers = [] if run.options.restart else run.folder.stored_fits()
        stored = {each: Store(run.folder.checkpoints_of(each)).newest_info() for each in numbers}
        if stored.get(1) and "fit" not in stored[1]:
            raise run.refusal(["it is a run of the hvdtrain command"])
        self._unused = {number: info for number, info in stored.items() if info}
        self._highest, self._latest = max(self._unused, default=0), Position()
        self._outcomes = {k: v["fit"]["outcome"] for k, v in self._unused.items() if "outcome" in v["fit"]}
        positions = (Position(**each["position"]) for each in self._unused.values())
        self._total = max(positions, key=lambda each: each.step, default=Position())
        self._places = [(each.get("identity") or {}).get("place") for each in self._unused.values()]

    def _find(
        self, identity: FitIdentity | None, in_line: int, planned: range
    ) -> tuple[int | None, list[str]]:
        """Return the number of the stored fit that this one is, and the differences that do not count."""
        for number in sorted(self._unused.keys() - self._rejected, key=lambda each: (each != in_line, each)):
            info = self._unused[number]
            if not (identity and info.get("identity")):  # Such a fit is known only by its place in line.
                if number == in_line and not self._cannot_go_on(number, planned):
                    return number, []
            elif identity.is_in_place(info) or not self._needs_its_place(identity, info):
                found = identity.differences(info, is_first_fit=number == 1)
                is_all_accepted = all(self._accepts(each, identity, number, in_line) for each in found)
                if is_all_accepted and not self._cannot_go_on(number, planned):
                    return number, found
        return None, []

    def _needs_its_place(self, identity: FitIdentity, info: Info) -> bool:
        """Unless the script has seeded itself, two fits that start alike would not have under `python`."""
        return self._has_our_seed or not identity.is_seeded_like(info)

    def _accepts(self, difference: str, identity: FitIdentity, number: int, in_line: int) -> bool:
        info = self._unused[number]
        is_edited = identity.is_edited(info)
        if difference.startswith("the seed") and not is_edited:  # The skipped code may have set another.
            is_unique = identity.is_in_place(info) and self._places.count(info["identity"]["place"]) == 1
            return is_unique and (number != in_line or self._has_departed)
        if difference == WEIGHTS_DIFFER and not is_edited:
            # Training again may round differently, and a script that skips fits draws other first weights.
            has_skipped = number != in_line and identity.is_in_place(info) and not _has_ended(info)
            return has_skipped or (self._may_start_elsewhere and number == in_line)
        # A run that has diverged goes on from its last good state once the cause is mended.
        if not (info.get("diverged") and number == in_line == self._highest and identity.is_in_place(info)):
            return False
        is_a_cure = "learning_rate" in difference or "callback" in difference
        return difference.startswith("the data") or (is_edited and is_a_cure)

    def _cannot_go_on(self, number: int, planned: range) -> list[str]:
        info = self._unused[number]
        fit, begun = info["fit"], info["fit"]["epoch"] + bool(info["position"]["consumed"])
        if info.get("identity") and planned and begun > planned.stop:
            return [f"epochs is now {planned.stop}, and the stored fit has trained for longer"]
        trains_on = planned and fit["epoch"] < planned.stop and not fit["stopped"]
        if trains_on and number < self._highest and _has_ended(info):
            return [f"fit {number} would now train on, and other fits came after it"]
        return []

    def _new_number(self, run: Run, identity: FitIdentity | None, in_line: int, planned: range) -> int:
        """Raise if the script has been edited so that this fit would replace a stored one."""
        if identity and not self._is_in_its_place(identity, in_line):
            self._avoid_a_twin(identity)
        if not (info := self._unused.get(in_line)):
            return self._highest + 1 if self._has_departed else in_line
        differences = (
            identity.differences(info, is_first_fit=in_line == 1) if identity and info.get("identity") else []
        )
        differences += self._cannot_go_on(in_line, planned)
        if not (identity and info.get("identity")) or self._is_a_mistake(identity, in_line):
            raise run.refusal(differences)
        if not self._has_departed and self._reseeds_after is None and not self._rejected:
            log.warning(
                "this is not the fit %d that %s holds, as %s. It is trained as fit %d, and the others stay",
                *(in_line, run.options.folder, masked((differences or ["it is called elsewhere"])[0])),
                self._highest + 1,
            )
        return self._highest + 1

    def _avoid_a_twin(self, identity: FitIdentity) -> None:
        """Under `python`, a fit that follows a skipped one of the same kind would not repeat it."""
        script = jobs.current().script
        if not (script and script.can_start_again and self._has_our_seed and self._reseeds_after is None):
            return
        alike = (each for each in self._unused.values() if identity.starts_like(each))
        twins = (each for each in alike if not identity.differences(each, is_first_fit=False))
        if not self._has_departed and any(twins):
            assert script.seed is not None
            log.warning(
                "the script has skipped a fit that this run holds, so the run's seed would give the next one "
                "the same first weights. The script starts again, with a fresh seed"
            )
            self._reseeds_after = len(self._taken)
            raise self._start_again(script.seed if self._taken else seeds.fresh_seed())

    def _is_in_its_place(self, identity: FitIdentity, in_line: int) -> bool:
        """Whether the fit is called where the next stored one was, and no other stored one was."""
        info = self._unused.get(in_line, {})
        place = (info.get("identity") or {}).get("place")
        return bool(info) and (not place or (identity.is_in_place(info) and self._places.count(place) == 1))

    def _is_a_mistake(self, identity: FitIdentity, in_line: int) -> bool:
        """An edited script that makes another fit in a stored one's place may have the wrong folder."""
        is_first_departure = not self._has_departed and self._reseeds_after is None
        return (
            is_first_departure
            and identity.is_edited(self._unused[in_line])
            and self._is_in_its_place(identity, in_line)
        )

    def _depart(self, key: int) -> None:
        """The script has left the earlier run's path, and must not go on to draw that run's numbers.

        The new ones follow from `key`, so that a later rerun which leaves the path here draws them too.
        """
        if not self._has_departed:
            self._has_departed = True
            self.files.expect_other_results()
            if self._has_our_seed:
                seeds.reseed(f"{jobs.current().script.seed} {key}")  # type: ignore[union-attr]

    def _start_again(self, seed: int) -> StartAgain:
        self.files.end_training()
        self._taken, self._finished, self._has_our_seed = [], [], True
        _followers().clear()
        self._has_departed = self._may_start_elsewhere = False
        return StartAgain(seed)

    def _start_for(self, info: Info | None) -> Position:
        """A new fit counts on from all stored ones. One with no stored start counts from the one before."""
        return replace(self._latest if info else self._total, score=None, best_score=None, consumed=0)

    def _superseded(self, number: int, weights: frozenset[str], keep: int) -> tuple[tuple[int, int], ...]:
        """In a loop of fits on one model, the early ones lose their weights.

        A rerun must train those again. So no more are dropped once they have taken as long as may lie between
        two checkpoints.
        """
        same = [*(each for each in self._finished if each.weights == weights), _Finished(number, weights, 0)]
        if len(same) <= keep or sum(each.seconds for each in same[:-keep]) > DEFAULT_SECONDS:
            return ()
        return ((same[-keep - 1].number, same[-keep].number),)


def _has_ended(info: Info) -> bool:
    """A fit that was killed, has diverged or has raised an error has not."""
    planned = (info.get("identity") or {}).get("epochs", 0)
    return bool(info["fit"]["stopped"]) or info["fit"]["epoch"] >= planned


def _has_our_seed() -> bool:
    """Whether Python's generator, which gives Keras's first weights, still runs on a seed that we chose."""
    script = jobs.current().script
    if not script or script.seed is None or script.is_seed_given:
        return False
    return has_led_to_pythons_state(_followers().setdefault(script.seed, random.Random(script.seed)))


_followers: Callable[[], dict[int, random.Random]] = jobs.per_job(dict)
#: By run folder.
ledgers: Callable[[], dict[str, Ledger]] = jobs.per_job(dict)


def ledger_of(folder: str) -> Ledger:
    key = folder if cloud.is_remote(folder) else os.path.realpath(folder)
    if key not in ledgers():
        ledgers()[key] = Ledger(key)
    return ledgers()[key]


def watch_files(folder: str) -> None:
    """Begin the folder's ledger now, so that it sees what the script writes before its first fit."""
    ledger_of(folder)
