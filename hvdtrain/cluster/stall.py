"""Decide from the ranks' reports whether the job has stalled, and which ranks are the cause. Uses no MPI."""

from collections.abc import Mapping
from dataclasses import dataclass

from hvdtrain.cluster.world import name_ranks

# Work that is marked slow counts as hung after this many stall timeouts, and never in under an hour.
_SLOW_TIMEOUTS = 12
_SLOW_FLOOR_SECONDS = 3600.0
# A rank that has finished will never join the others' collective, so this case needs no full stall timeout.
# It needs only enough time for messages that are under way to arrive.
_ABANDONED_SECONDS = 20.0
FINALIZE = "finalize"


@dataclass(frozen=True)
class Status:
    """One rank's report. `idle` is the seconds since its last sign of progress."""

    phase: str = "start-up"
    beats: int = 0
    idle: float = 0.0
    waiting: bool = False
    paused: bool = False
    slow_work: str = ""
    grace: float = 0.0
    place: str = ""
    #: Whether the rank is a worker that a signal has reached.
    interrupted: bool = False

    @property
    def activity(self) -> str:
        return self.slow_work or self.phase


def describe_silence(ranks: Mapping[int, Status], hosts: tuple[str, ...], seconds: float) -> str:
    """Name ranks that have stopped reporting, given their last reports."""
    activities = ", ".join(dict.fromkeys(status.activity for status in ranks.values()))
    return (
        f"stalled: no word from {name_ranks(ranks, hosts)} for {seconds:g} s (last seen in: {activities}). "
        "The process is frozen, or its host or link is down."
    )


def find_hang(ranks: Mapping[int, Status], hosts: tuple[str, ...], timeout: float) -> str | None:
    """Describe the hang if all ranks answer, none makes progress, and none has a reason to take long."""
    working = {rank: status for rank, status in ranks.items() if not status.waiting}
    if any(status.paused for status in working.values()):
        return None
    if any(status.slow_work for status in working.values()):
        timeout = max(_SLOW_TIMEOUTS * timeout, _SLOW_FLOOR_SECONDS)
    idle = min(status.idle for status in ranks.values())
    finished = [rank for rank, status in ranks.items() if status.phase == FINALIZE]
    if not working and 0 < len(finished) < len(ranks) and idle >= min(timeout, _ABANDONED_SECONDS):
        return f"stalled: {name_ranks(finished, hosts)} exited while the other ranks were in a collective."
    if idle < timeout:
        return None

    late = list(working)
    if len(late) == len(ranks):
        furthest = max(status.beats for status in ranks.values())
        late = [rank for rank, status in ranks.items() if status.beats < furthest]
    lines = [f"stalled: no progress for {timeout:g} s."]
    if late:
        lines[0] += f" Late: {name_ranks(late, hosts)}."
    places: dict[str, list[int]] = {}
    for rank, status in sorted(ranks.items()):
        state = "waiting for others in" if status.waiting else "in"
        places.setdefault(f"{state} {status.activity}, at {status.place}", []).append(rank)
    lines += [f"  {name_ranks(there, hosts)}: {place}" for place, there in places.items()]
    lines.append("If the work really takes this long, raise --stall-timeout.")
    return "\n".join(lines)
