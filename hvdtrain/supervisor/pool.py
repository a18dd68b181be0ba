"""Tracks which hosts answer, and when to try the lost ones again."""

import time
from collections.abc import Callable, Iterable, Sequence
from queue import SimpleQueue
from typing import Any

from hvdtrain.supervisor.member import Member

_TICK_SECONDS, _PING_SECONDS = 0.05, 1.0
_LONGEST_COOL_DOWN = 6 * 3600.0


def next_cool_down(first: float, last: float, stayed: float) -> float:
    """Return how long to wait before trying a lost host again.

    The wait is twice the `last` one, which is 0 at the first loss. It goes back to `first` if the host has
    `stayed` up for ten times the last wait.
    """
    return first if stayed >= 10 * last else min(2 * last, max(first, _LONGEST_COOL_DOWN))


class Pool:
    def __init__(
        self,
        names: Iterable[str],
        settings: dict[str, Any],
        timeout: float,
        cool_down: float,
        lost: Callable[[str, str], None],
        remote_shell: Sequence[str] = (),
    ) -> None:
        """When a host fails, `lost` is called with its name and the reason."""
        settings, self._lost = settings | {"patience": 2 * timeout}, lost
        self.events: SimpleQueue[dict[str, Any]] = SimpleQueue()
        self._connect = lambda name: Member(name, settings, timeout, self.events, remote_shell)
        #: A host that returns goes to the end, so that rank 0 stays on its host.
        self._members = {name: self._connect(name) for name in names}
        self._first_cool_down, self._cool_downs = cool_down, dict.fromkeys(self._members, 0.0)
        self._retry_at: dict[str, float] = {}
        self._absent: set[str] = set()
        self._pinged_at = self._ticked_at = time.monotonic()

    def ready(self) -> list[Member]:
        return [each for each in self._members.values() if each.facts and not each.problem]

    def tick(self) -> None:
        time.sleep(_TICK_SECONDS)
        now, before = time.monotonic(), self._ticked_at
        self._ticked_at = now
        for member in list(self._members.values()):
            if now - before > _PING_SECONDS:
                member.extend_deadlines(now - before)
            if member.problem:
                self.drop(member, member.problem)
            elif member.facts:
                self._absent.discard(member.name)
        for name in [name for name, moment in self._retry_at.items() if moment <= now]:
            del self._retry_at[name]
            self._members[name] = self._connect(name)
        if now - self._pinged_at > _PING_SECONDS:
            self.order()

    def order(self, **order: Any) -> None:
        self._pinged_at = time.monotonic()
        for member in self.ready():
            member.order(**order)

    def probe(self, **order: Any) -> None:
        """Give an order, and wait until each host that was present has answered or is lost."""
        self.order(**order)
        asked = {each: each.orders_given for name, each in self._members.items() if name not in self._absent}
        while any(not each.has_answered(asked[each]) for each in self._members.values() if each in asked):
            self.tick()

    def drop(self, member: Member, reason: str) -> None:
        """Disconnect a host, and schedule a retry. A failed retry does not lengthen the cool-down."""
        name, stayed = member.name, time.monotonic() - member.started_at
        self._members.pop(name).close()
        if name not in self._absent:
            self._absent.add(name)
            self._lost(name, reason)
            self._cool_downs[name] = next_cool_down(self._first_cool_down, self._cool_downs[name], stayed)
        self._retry_at[name] = time.monotonic() + self._cool_downs[name]

    def close(self) -> None:
        for member in self._members.values():
            member.close()
