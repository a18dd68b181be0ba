"""The soak's job under `hvdtrain launch`, as it can be seen from outside."""

import contextlib
import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import psutil

from benchmarks import soak_recipe
from hvdtrain.checkpoint import Store
from hvdtrain.cluster.supervised import VARIABLE
from testbed.hosts import Hosts, Word

HEAD, WORKERS = "head", ("a", "b", "c")
HOST_TIMEOUT, HANG_SECONDS, CLEAN_UP_SECONDS = 4, 120, 20
#: The script takes so many steps in an epoch.
SCRIPT_STEPS = 45


class Job:
    def __init__(self, hosts: Hosts, folder: Path, is_script: bool) -> None:
        self.is_script = is_script
        self.hosts, self.folder, self.store = hosts, folder, Store(folder / "run/checkpoints")
        for name in ("events", soak_recipe.MARKS):
            (folder / name).touch()
        self._events = _following(folder / "events", _event)
        self._marks = _following(folder / soak_recipe.MARKS, _mark)

    def training(self, steps: int, *flags: str | Path) -> tuple[Word, ...]:
        """The command that trains for at least so many steps."""
        recipe = Path(soak_recipe.__file__)
        if self.is_script:
            epochs = -(-steps // SCRIPT_STEPS)
            return "hvdtrain", "run", "--seed", 0, *flags, recipe.with_name("soak_script.py"), epochs
        length = ("--epochs", 100_000, "--max-steps", steps)
        return "hvdtrain", "train", f"{recipe}:recipe", "--dataset", "digits", *length, *flags

    def start(self, steps: int = 10**6) -> None:
        quick = ("--host-timeout", HOST_TIMEOUT, "--cool-down", 1, "--max-restarts", 100_000)
        launch = ("hvdtrain", "launch", "-H", ",".join(WORKERS), *quick, "--events", "events", "--")
        line = (*launch, *self.training(steps, "--checkpoint-every", "2s", "--output-dir", "run"))
        before = len(self.events("launched"))
        with (self.folder / "log").open("a") as log:
            self.process = self.hosts.start(
                HEAD, "env", "-C", self.folder, *line, stdout=log, stderr=subprocess.STDOUT
            )
        self.wait_for(lambda: len(self.events("launched")) > before, "a launch")

    def fail(self, what: str) -> NoReturn:
        sys.exit(f"{what}; see {self.folder}/log")

    def wait_for(self, condition: Callable[[], object], what: str) -> None:
        deadline = time.monotonic() + HANG_SECONDS
        while not condition():
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.fail(f"the job ended or hung before {what}")
            time.sleep(0.01)

    def ends(self, status: int, seconds: float) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(seconds)
        if self.process.returncode != status:
            self.fail(f"the status within {seconds} s is {self.process.returncode}, not {status}")
        self.has_ended(self.hosts.processes(*self.hosts.names))

    def has_ended(self, processes: list[psutil.Process]) -> None:
        deadline = time.monotonic() + CLEAN_UP_SECONDS
        while left := set(processes) & set(self.hosts.processes(*self.hosts.names)):
            if time.monotonic() > deadline:
                self.fail(f"left behind: {left}")
            time.sleep(0.1)

    def events(self, kind: str) -> list[dict[str, Any]]:
        return [entry for entry in next(self._events) if entry["event"] == kind]

    def launch(self) -> dict[str, Any]:
        """The newest."""
        return self.events("launched")[-1]

    def batches(self, launch: dict[str, Any], phase: str, since: float = 0) -> list[float]:
        """When that launch began each batch of a phase, newest first."""
        found = []
        for number, doing, moment in reversed(next(self._marks)):
            if moment < max(since, launch["time"]):
                break
            if (number, doing) == (launch["launch"], phase):
                found.append(moment)
        return found

    def is_saving(self) -> bool:
        return any(self.store.folder.glob("*.partial"))

    def saved_step(self) -> int:
        """The newest checkpoint's, by its name alone."""
        return max(self.store.steps(), default=0)

    def ranks(self, *hosts: str) -> dict[psutil.Process, int]:
        """Each with the number of its launch."""
        found = {}
        for process in self.hosts.processes(*hosts):
            with contextlib.suppress(psutil.Error, KeyError):
                found[process] = json.loads(process.environ()[VARIABLE])["launch"]
        return found


def _following(path: Path, parse: Callable[[str], Any]) -> Iterator[list[Any]]:
    """Each item is all whole lines so far."""
    entries, rest = [], ""
    with path.open() as file:
        while True:
            *lines, rest = (rest + file.read()).split("\n")
            entries += map(parse, lines)
            yield entries


def _event(line: str) -> dict[str, Any]:
    entry = json.loads(line)
    return entry | {"time": datetime.fromisoformat(entry["time"]).timestamp()}


def _mark(line: str) -> tuple[int, str, float]:
    launch, phase, moment = line.split()
    return int(launch), phase, float(moment)
