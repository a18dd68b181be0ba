"""The supervisor: it launches the job, watches it, and decides whether to launch it again."""

import json
import logging
import math
import os
import shlex
import signal
import time
import uuid
from collections import Counter
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from hvdtrain.cluster.supervised import Supervision
from hvdtrain.errors import EXIT_BAD_INPUT, EXIT_INTERRUPTED, HvdtrainError, InputError
from hvdtrain.masking import masked_command
from hvdtrain.supervisor import mpirun
from hvdtrain.supervisor.environment import local_gpu_lists
from hvdtrain.supervisor.member import Member
from hvdtrain.supervisor.pool import Pool
from hvdtrain.supervisor.stdin import StandardInput
from hvdtrain.trainer import values
from hvdtrain.trainer.settings import setting

log = logging.getLogger(__name__)

#: After its last save, a job that was asked to stop gets this long to end by itself.
_EXIT_SECONDS = 10.0


@dataclass(frozen=True, kw_only=True)
class LaunchOptions:
    min_hosts: int = setting(1, values.integer(1), "N", "give up when fewer than N hosts answer")
    max_restarts: int = setting(100, values.integer(0), "N", "give up after more than N failures")
    host_timeout: float = setting(30, values.duration, "TIME", "drop a host that is silent for this long")
    cool_down: float = setting(
        60,
        values.duration,
        "TIME",
        "wait this long before trying a lost host again; it doubles with each loss",
    )
    events: str = setting(
        "hvdtrain-launch.jsonl", values.path, "FILE", "append each event to FILE as a line of JSON"
    )
    mpi_args: Sequence[str] = setting(
        (), shlex.split, "TEXT", 'further flags for mpirun, as in --mpi-args="--tag-output"'
    )


@dataclass(frozen=True, kw_only=True)
class Job(LaunchOptions):
    #: The number of ranks on each host. 0 means as many as mpirun would give it by default.
    slots: Counter[str]
    command: list[str]
    mpirun: str
    #: Whether rank 0 runs a script, which gets the standard input. The other hosts need none of its files.
    is_script: bool = False
    #: Whether that script is a Jupyter kernel, and this process is the one that Jupyter has started for it.
    is_kernel: bool = False
    #: The command that reaches another host. It is empty if all ranks are on this one.
    remote_shell: Sequence[str] = ()


@dataclass
class _Launch:
    number: int
    members: list[Member]
    #: mpirun's exit status, or None if the supervisor ended it.
    status: int | None = None
    saved: bool = False
    #: After a request to stop, the supervisor waits until this time for the ranks to save and exit.
    saving_until: float = 0.0
    asked_to_stop: bool = False
    error: str = ""
    #: The status with which a script has ended by itself. There is then no relaunch, which would end in the
    #: same way.
    own_status: int | None = None
    #: Whether the script has exited without finalizing MPI, so that the other ranks are still waiting for it.
    has_vanished: bool = False
    #: The id of the script's process, on the first member's host.
    script: int | None = None
    lost: list[str] = field(default_factory=list)

    @property
    def has_ended_in_order(self) -> bool:
        """Whether all ranks have exited by themselves, so that none is left to kill."""
        return self.status == 0 and not self.lost

    @property
    def reason(self) -> str:
        """Why the launch has failed, in one line."""
        reason = self.error or (f"lost {', '.join(self.lost)}" if self.lost else "")
        return reason.partition("\n")[0].rstrip(":") or f"mpirun exited with status {self.status}"


class Supervisor:
    def __init__(self, job: Job) -> None:
        self._job, self._id = job, uuid.uuid4().hex
        self._launch = _Launch(0, [])
        self._saved: set[str] = set()
        #: `_signals` counts the requests to stop. `_arrived` holds the signals that are not yet handled.
        self._signals, self._arrived = 0, list[int]()
        self._has_passed_term = False
        self._stdin = StandardInput() if job.is_script else None
        #: Jupyter's process id. It sets JPY_PARENT_PID if it wants its kernels to end when it does.
        self._jupyter = os.getppid() if job.is_kernel and "JPY_PARENT_PID" in os.environ else None

    def run(self) -> int:
        job = self._job
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
            signal.signal(number, self._on_signal)
        signal.signal(signal.SIGHUP, lambda *_: self._record("hung_up"))  # The login has dropped.
        if job.remote_shell:
            for name in local_gpu_lists(os.environ):
                log.warning("%s names this host's own GPUs, so the other hosts do not get it", name)
        settings = {
            "supervisor": self._id,
            "folder": "" if job.is_script else os.getcwd(),
            "program": job.command[0],
        }
        self._pool = Pool(
            job.slots, settings, job.host_timeout, job.cool_down, self._on_loss, job.remote_shell
        )
        with closing(self._pool):
            try:
                status = self._launch_once() if job.is_kernel else self._launch_until_done()
            except HvdtrainError as error:
                self._record("gave_up", reason=str(error), status=error.exit_code)
                raise
        self._record("ended", status=status)
        return status

    def _launch_until_done(self) -> int:
        job, restarts, unsaved_launches = self._job, 0, 0
        self._pool.probe()
        while not (self._signals or self._arrived):
            earlier, launch = self._launch, self._launch_and_watch()
            if launch.own_status is not None and not launch.lost:
                return launch.own_status
            if launch.has_ended_in_order:
                return 0
            is_told_to_stop = self._signals or self._arrived or self._has_passed_term
            if is_told_to_stop or (launch.status == EXIT_INTERRUPTED and not launch.asked_to_stop):
                break
            unsaved_launches = 0 if launch.saved else unsaved_launches
            if launch.status == EXIT_INTERRUPTED:
                continue
            reason = launch.reason
            self._record("failed", status=launch.status, lost=launch.lost, reason=reason, saved=launch.saved)
            if launch.status == EXIT_BAD_INPUT:
                self._drop_returned_hosts(earlier, reason)
                continue
            restarts, unsaved_launches = restarts + 1, unsaved_launches + (not launch.saved)
            if unsaved_launches == 2:
                raise HvdtrainError(f"gave up: two launches in a row saved nothing. The last: {reason}")
            if restarts > job.max_restarts:
                raise HvdtrainError(f"gave up after --max-restarts {job.max_restarts}: {reason}")
            log.warning("launch %d failed: %s", launch.number, reason)
        return EXIT_INTERRUPTED

    def _launch_once(self) -> int:
        """Run a Jupyter kernel, with no relaunch.

        A new kernel would have none of the user's variables, so it is left to Jupyter to start one and to
        tell the user.
        """
        self._pool.probe()
        launch = self._launch_and_watch()
        if launch.own_status is not None:
            return launch.own_status
        if self._signals or launch.has_ended_in_order:
            return 0
        raise HvdtrainError(f"the kernel has died: {launch.reason}")

    def _launch_and_watch(self) -> _Launch:
        job, members = self._job, self._pool.ready()
        if len(members) < job.min_hosts:
            count = f"{len(members)} of {len(job.slots)} hosts"
            raise HvdtrainError(f"gave up: {count} can run the job, and --min-hosts is {job.min_hosts}")
        self._launch = _Launch(self._launch.number + 1, members)
        self._watch(self._launch)
        return self._launch

    def _drop_returned_hosts(self, earlier: _Launch, reason: str) -> None:
        """After a launch was refused for bad input, drop the hosts that have returned since the one before.

        The same command ran without those hosts, so they must be the cause. If there are none, give up.
        """
        now = self._launch.members
        returned = [each for each in self._pool.ready() if each in now and each not in earlier.members]
        if not (self._saved and returned and now[0] not in returned):
            raise InputError(f"gave up, as another launch would be refused too: {reason}")
        for member in returned:
            self._pool.drop(member, reason)

    def _watch(self, launch: _Launch) -> None:
        job, pool = self._job, self._pool
        hosts = [each.facts for each in launch.members if each.facts]
        slots = {
            each.name: job.slots[each.name] or mpirun.usual_slots(host)
            for each, host in zip(launch.members, hosts, strict=True)
        }
        folders = {host.name: each.folder for host, each in zip(hosts, launch.members, strict=True)}
        line = mpirun.command_line(job.mpirun, slots, hosts, job.mpi_args)
        log.info("launch %d: %s", launch.number, shlex.join(masked_command([*line, *job.command])))
        self._record("launched", hosts=slots)
        supervision = Supervision(self._id, launch.number, folders, sorted(self._saved))
        if variables := (mpirun.variables_for_agents(line, hosts) if job.remote_shell else {}):
            pool.probe(variables=variables)
        with open(self._stdin.pipe() if self._stdin else os.devnull, "rb") as stdin:
            process = mpirun.start(line, hosts, job.command, supervision, stdin.fileno(), variables)
        try:
            while (status := process.poll()) is None and not launch.lost and self._signals < 2:
                pool.tick()
                if self._arrived and job.is_script and not launch.script:
                    pool.probe()  # The script may have started, with its event not yet received.
                saved = self._read_events()
                (self._act_for_jupyter if job.is_kernel else self._act_on_signals)(launch)
                if launch.has_vanished or (job.is_kernel and self._signals):
                    break
                # A kernel cannot be stopped to take a host back, as it would lose the user's variables.
                returned = [x.name for x in pool.ready() if x not in launch.members and not job.is_kernel]
                if (self._signals or (saved and returned)) and not launch.asked_to_stop:
                    launch.asked_to_stop = True
                    pool.order(stop=launch.number)
                    why = "a second signal ends it at once" if self._signals else f"{returned[0]} is back"
                    log.info("asking the job to save and stop: %s", why)
                    # The job may have reported that it can save, in an event that is not yet received.
                    if self._signals:
                        pool.probe()
                elif self._signals and time.monotonic() > launch.saving_until:
                    break
            launch.status = status
            if status == 0:
                pool.probe()  # Open MPI 5 also exits with 0 when its ssh to a host ends.
        finally:
            if not launch.has_ended_in_order:
                mpirun.end(process)
        # As under `python`, the programs that a script has started may outlive it.
        pool.probe(end=True, release=launch.number if launch.has_ended_in_order else None)
        self._read_events()

    def _read_events(self) -> bool:
        """Apply the ranks' new events to the current launch, and return whether one of them was a save."""
        launch, saved = self._launch, False
        while not self._pool.events.empty():
            event = self._pool.events.get()
            if event["launch"] != launch.number:
                continue
            if event["event"] == "saved":
                launch.saved = saved = True
                self._saved.add(event["folder"])
            elif event["event"] == "saving":
                launch.saving_until = math.inf if event["possible"] else time.monotonic() + _EXIT_SECONDS
            elif event["event"] == "exiting":
                launch.own_status = launch.own_status or event["status"]
            elif event["event"] == "vanished":
                launch.has_vanished = True
                # After an error of ours, rank 0 was ended by its watchdog and not by the script.
                launch.own_status = launch.own_status if launch.error else event["status"]
            elif event["event"] == "script":
                launch.script = event["pid"]
            elif event["event"] == "error":
                launch.error = launch.error or event["message"]
        return saved

    def _on_loss(self, name: str, reason: str) -> None:
        log.warning("host %s is left out: %s", name, reason)
        self._record("host_lost", host=name, reason=reason)
        if any(each.name == name for each in self._launch.members):
            self._launch.lost.append(name)

    def _on_signal(self, number: int, frame: object) -> None:
        self._arrived.append(number)

    def _act_on_signals(self, launch: _Launch) -> None:
        """Forward every INT and the first TERM to a running script. Any other signal stops the job."""
        while self._arrived:
            number = self._arrived.pop(0)
            is_first_term = number == signal.SIGTERM and not self._has_passed_term
            if launch.script and (number == signal.SIGINT or is_first_term):
                self._has_passed_term |= is_first_term
                launch.members[0].order(signal=[launch.script, number])
            else:
                self._signals += 1 + (number == signal.SIGTERM and self._has_passed_term)

    def _act_for_jupyter(self, launch: _Launch) -> None:
        """Forward INT to the kernel once it has started. Any other signal, or Jupyter's exit, ends it."""
        while self._arrived:
            if self._arrived.pop(0) != signal.SIGINT:
                self._signals += 1
            elif launch.script:
                launch.members[0].order(signal=[launch.script, signal.SIGINT])
        if self._jupyter not in (None, os.getppid()):
            self._signals += 1

    def _record(self, event: str, **details: Any) -> None:
        now = datetime.now().astimezone().isoformat()
        entry = {"time": now, "event": event, "launch": self._launch.number}
        # A full disk must not end the run.
        with suppress(OSError), open(self._job.events, "a", encoding="utf-8") as file:
            file.write(json.dumps(entry | details) + "\n")
