"""The supervisor's agent, which runs on each host beside the ranks.

It shows the supervisor that the host is alive. It kills the host's ranks when the supervisor orders that, or
when it loses contact with the supervisor. The first line of its standard input holds its settings. Each
further line is an order in JSON, which it answers with the events that the ranks have reported since.
"""

import contextlib
import json
import os
import select
import shutil
import signal
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

import psutil

from hvdtrain.cluster import supervised
from hvdtrain.cluster.launcher import DAEMON_NAMES, STOPPED
from hvdtrain.doctor.facts import examine_host
from hvdtrain.supervisor import variables


class Ranks:
    """This host's processes of one supervisor, which all carry its id in their environment."""

    def __init__(self, supervisor: str) -> None:
        self._supervisor = supervisor
        #: MPI's daemons, which would wait a long time for an unreachable launcher. A daemon can be found only
        #: as the parent of a live rank, so each one is remembered here.
        self._daemons: set[psutil.Process] = set()
        #: The number of a launch that has ended in order. Whatever it has left running is the user's to keep.
        self.released = 0

    def find(self) -> list[psutil.Process]:
        found, here = [], os.readlink("/proc/self/ns/uts")  # Containers may see each other's processes.
        for pid in psutil.pids():
            with contextlib.suppress(psutil.Error, OSError, ValueError):
                process = psutil.Process(pid)
                mark = process.environ().get(supervised.VARIABLE, "")
                if self._supervisor not in mark or json.loads(mark)["launch"] == self.released:
                    continue
                if os.readlink(f"/proc/{pid}/ns/uts") == here:
                    found.append(process)
                    if (parent := process.parent()) and parent.name().startswith(DAEMON_NAMES):
                        self._daemons.add(parent)
        return found

    def any_stopped(self) -> bool:
        with contextlib.suppress(psutil.Error):
            return any(process.status() in STOPPED for process in (*self.find(), *self._live_daemons()))
        return False

    def signal(self, pid: int, number: int) -> None:
        """Signal a script. Ctrl-C reaches its children too, as it does in a terminal."""
        for script in [each for each in self.find() if each.pid == pid]:
            with contextlib.suppress(psutil.Error):
                for process in [
                    script,
                    *(script.children(recursive=True) if number == signal.SIGINT else ()),
                ]:
                    process.send_signal(number)

    def end(self) -> None:
        for _ in range(3):  # Repeat, because a process may fork meanwhile.
            for process in (*self.find(), *self._live_daemons()):
                with contextlib.suppress(psutil.Error):
                    process.kill()

    def _live_daemons(self) -> set[psutil.Process]:
        self._daemons = {each for each in self._daemons if each.is_running()}
        return self._daemons


def main() -> None:
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: sys.exit(1))
    orders = os.fdopen(0, "rb", buffering=0)
    settings = json.loads(orders.readline())
    ranks = Ranks(settings["supervisor"])
    ranks.end()  # An earlier agent on this host may have left ranks running.
    for kind, there in (("folder", os.path.isdir), ("program", shutil.which)):
        if settings[kind] and not there(settings[kind]):
            sys.exit(f"it has no {kind} {settings[kind]}")
    with tempfile.TemporaryDirectory(prefix="hvdtrain-launch-") as folder, contextlib.ExitStack() as offers:
        _say(folder=folder, host=asdict(examine_host(with_tensorflow=False)))
        with Path(folder, supervised.EVENTS).open("a+b", buffering=0) as events:
            unread, patience = b"", settings["patience"]
            try:
                while select.select([orders], [], [], patience)[0] and (line := orders.readline()):
                    order = json.loads(line)
                    if order.get("variables"):
                        offers.enter_context(variables.offer(order["variables"], folder))
                    if order.get("stop"):
                        supervised.stop_file(folder, order["stop"]).touch()
                    if order.get("signal"):
                        ranks.signal(*order["signal"])
                    if order.get("release"):
                        ranks.released = order["release"]
                    if order.get("end"):
                        ranks.end()
                    *whole, unread = (unread + events.read()).split(b"\n")
                    news = list(map(json.loads, whole))
                    _say(number=order["number"], events=news, stopped=ranks.any_stopped())
            finally:
                ranks.end()


def _say(**answer: Any) -> None:
    """Send an answer. It starts a new line, because a login script may have printed an unfinished one."""
    print("\n" + json.dumps({"hvdtrain": answer}, default=str), flush=True)


if __name__ == "__main__":
    main()
