"""Strike a run under `hvdtrain launch` with random faults, and check that it ends as an unbroken one does.

    python -m benchmarks.soak [--faults 200] [--every 60] [--script]

It fails on a hang, a lost checkpoint, a process left behind, or other losses or weights. Needs test hosts.
"""

import argparse
import csv
import random
import signal
import statistics
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from benchmarks.soak_job import HANG_SECONDS, HEAD, HOST_TIMEOUT, WORKERS, Job
from hvdtrain.checkpoint import Store
from hvdtrain.errors import EXIT_INTERRUPTED
from testbed.hosts import missing, send, start_hosts

KINDS = ("kill-rank", "kill-host", "freeze-rank", "freeze-host", "cut")
PHASES = ("start-up", "step", "save", "evaluation")
START_UP_SECONDS = 12


@dataclass
class Fault:
    kind: str
    phase: str
    launch: dict[str, Any]
    time: float
    #: Whether the launch failed. It outlives a short freeze or cut.
    fatal: bool = False


def aim(job: Job, kind: str, phase: str, chance: random.Random) -> tuple[str, list[psutil.Process]] | None:
    """Wait for the phase, and return a host and its victims. None if the launch ends first."""
    job.wait_for(lambda: len(job.launch()["hosts"]) > 1, "a host's return")
    launch = job.launch()
    host = chance.choice(list(launch["hosts"]))

    def ranks() -> list[psutil.Process]:
        time.sleep(0.1)
        return [rank for rank, number in job.ranks(host).items() if number == launch["launch"]]

    job.wait_for(lambda: job.launch() != launch or ranks(), "a rank's start")
    victims, now = job.hosts.processes(host) if kind.endswith("host") else ranks(), time.time()
    moment = launch["time"] + chance.uniform(0, START_UP_SECONDS)
    is_due = {
        "start-up": lambda: time.time() > moment or job.batches(launch, "step"),
        "save": lambda: job.batches(launch, "step", now) and job.is_saving(),
    }.get(phase, partial(job.batches, launch, phase, now))
    job.wait_for(lambda: job.launch() != launch or is_due(), f"the phase {phase}")
    return (host, victims) if job.launch() == launch else None


def strike(job: Job, kind: str, phase: str, chance: random.Random) -> Fault:
    """Return when the job has come through the fault, or has been launched again."""
    while not (target := aim(job, kind, phase, chance)):
        pass
    (host, victims), launch, known = target, job.launch(), job.saved_step()
    if phase == "start-up" and job.batches(launch, "step"):
        phase = "step"
    fault, lasting = Fault(kind, phase, launch, time.time()), chance.uniform(0, 3 * HOST_TIMEOUT)
    if kind == "cut":
        job.hosts.cut(host)
        time.sleep(lasting)
        job.hosts.connect(host)
    elif kind.startswith("freeze"):
        send(victims, signal.SIGSTOP)
        time.sleep(lasting)  # Often into the next launch, so that the old ranks wake beside the new.
        send(victims, signal.SIGCONT)
    else:
        send(victims, signal.SIGKILL)
    settled = time.time() + 1.5
    job.wait_for(lambda: job.launch() != launch or job.batches(launch, "step", settled), "the next step")
    fault.fatal = any(each["time"] > fault.time for each in job.events("failed"))
    if job.saved_step() < known or any(job.store.folder.glob("*.damaged")):
        job.fail(f"the checkpoint of step {known} was lost")
    return fault


def recover(job: Job) -> None:
    """Wait for a save that the supervisor has heard of, as it gives up after two launches with none."""
    known = job.saved_step()
    job.wait_for(lambda: job.saved_step() > known, "a save")
    time.sleep(1.5)


def interrupt(job: Job) -> float:
    """Send USR1 to mpirun during a step, and start again. Return how long the job took to end."""
    job.wait_for(lambda: len(job.launch()["hosts"]) == len(WORKERS), "all hosts' return")
    job.wait_for(partial(job.batches, job.launch(), "step", time.time()), "a step")
    began = time.time()
    send([each for each in job.hosts.processes(HEAD) if each.name() in ("mpirun", "prterun")], signal.SIGUSR1)
    job.ends(EXIT_INTERRUPTED, HANG_SECONDS)
    seconds = time.time() - began
    job.start()
    return seconds


def soak(job: Job, flags: argparse.Namespace) -> list[Fault]:
    chance, faults, began = random.Random(flags.seed), [], time.time()
    for number in range(flags.faults):
        time.sleep(max(0, began + (number + 0.5) * flags.every - time.time()))
        starting = not job.batches(job.launch(), "step")
        fruitless = [each for each in job.events("failed")[-1:] if not each["saved"]]
        if fruitless and faults and faults[-1].fatal:
            recover(job)
            starting = False
        phase = "start-up" if starting and chance.random() < 0.5 else chance.choice(PHASES[1:])
        faults.append(fault := strike(job, chance.choice(KINDS), phase, chance))
        job.has_ended([rank for rank, of in job.ranks(*WORKERS).items() if of < fault.launch["launch"]])
        outcome = "launched again" if fault.fatal else "went on"
        print(f"{number + 1}: {fault.kind} in {fault.phase}, {outcome}; step {job.saved_step()}", flush=True)
    time.sleep(max(0, began + flags.faults * flags.every - time.time()))
    return faults


def column(run: Path, name: str) -> np.ndarray:
    with (run / "metrics.csv").open() as file:
        return np.array([float(row[name]) for row in csv.DictReader(file)])


def weights(run: Path) -> np.ndarray:
    arrays = Store(run / "checkpoints").last().read("shared")
    names = sorted(name for name in arrays if name.startswith(("model/", "weights/")))
    return np.concatenate([arrays[name].ravel() for name in names])


def finish(job: Job) -> None:
    """End the run, and compare it with one rank's that nothing strikes."""
    job.process.terminate()
    job.ends(EXIT_INTERRUPTED, HANG_SECONDS)
    last = job.saved_step() + 20
    job.start(last)
    job.ends(0, HANG_SECONDS)
    run, unbroken = job.folder / "run", job.folder / "unbroken"
    job.hosts.run(HEAD, *job.training(last, "--output-dir", unbroken), timeout=3600, check=True)
    if fault := difference(run, unbroken):
        job.fail(fault)


def difference(run: Path, unbroken: Path) -> str | None:
    if not np.array_equal(steps := column(run, "step"), column(unbroken, "step")):
        return "metrics.csv does not hold each step once"
    losses = np.abs(column(run, "loss") - column(unbroken, "loss")).max()
    values = np.abs(weights(run) - weights(unbroken)).max()
    print(
        f"{len(steps)} steps: losses differ from an unbroken run's by {losses:.1e}, weights by {values:.1e}"
    )
    return None if losses < 1e-3 and values < 1e-3 else "that is more than rounding"  # A NaN is not less.


def describe(job: Job, faults: list[Fault]) -> None:
    for name in ("kind", "phase"):
        print(dict(Counter(getattr(each, name) for each in faults)))
    launches, fatal = job.events("launched"), [each for each in faults if each.fatal]
    print(f"{len(fatal)} of {len(faults)} faults were fatal; {len(job.events('failed'))} launches failed")
    unfinished = (job.folder / "log").read_text(errors="replace").count("did not finish; going on")
    print(f"{unfinished} saves were left unfinished")
    for kind in KINDS:
        # A fault whose next launch is struck before its first step has no time of its own.
        following = ((each, launches[launches.index(each.launch) + 1]) for each in fatal if each.kind == kind)
        seconds = [steps[-1] - each.time for each, then in following if (steps := job.batches(then, "step"))]
        if seconds:
            middle, most = statistics.median(seconds), max(seconds)
            print(f"{kind} to the next step: median {middle:.1f} s, at most {most:.1f} s, of {len(seconds)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--every", type=float, default=0, metavar="SECONDS", help="default: with no pause")
    parser.add_argument("--interrupts", type=int, default=3, help="USR1s to mpirun, before the faults")
    parser.add_argument("--script", action="store_true", help="a script under `hvdtrain run`, not a command")
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    if reason := missing():
        parser.error(reason)
    with start_hosts((HEAD, *WORKERS)) as hosts:
        job = Job(hosts, Path(tempfile.mkdtemp(prefix="hvdtrain-soak-")), flags.script)
        print(f"the run is in {job.folder}", flush=True)
        job.start()
        for _ in range(flags.interrupts):
            print(f"USR1 ended the job in {interrupt(job):.1f} s", flush=True)
        recover(job)
        first, began = job.saved_step(), time.time()
        faults = soak(job, flags)
        kept, seconds = job.saved_step() - first, time.time() - began
        if faults:
            job.wait_for(lambda: job.batches(job.launch(), "step"), "the next step")
            describe(job, faults)
            share = kept * np.median(column(job.folder / "run", "step_seconds")) / seconds
            print(f"{share:.0%} of {seconds:.0f} s went into steps that were kept", flush=True)
        finish(job)


if __name__ == "__main__":
    main()
