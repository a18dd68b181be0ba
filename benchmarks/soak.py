"""Kill a random rank at random moments, and check that the run ends as an unbroken one does.

    python -m benchmarks.soak [--kills 50]

Each kill must end the job within 10 s, non-zero, with no process left and no checkpoint lost.
"""

import argparse
import contextlib
import json
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from hvdtrain.checkpoint import Store

LIMIT_SECONDS = 10
#: A save at every step makes kills land inside saves. An epoch is 23 steps.
TRAINING = "resnet --dataset digits --depth 8 --image-size 8 --batch-size 32 -q 1 --checkpoint-every 1"


def launch(folder: Path, epochs: int) -> psutil.Popen:
    command = ["mpirun", "-np", "2", sys.executable, "-m", "hvdtrain", *TRAINING.split()]
    with (folder.parent / f"{folder.name}.log").open("a") as log:
        flags = ["--epochs", str(epochs), "--lr-schedule", "constant", "--output-dir", str(folder)]
        return psutil.Popen([*command, *flags], stdin=subprocess.DEVNULL, stdout=log, stderr=log)


def saved_step(folder: Path) -> int:
    """The newest checkpoint's step, by its name alone."""
    return max((int(path.name[5:]) for path in folder.glob("checkpoints/step-" + "[0-9]" * 8)), default=0)


def kill_once(folder: Path, epochs: int, chance: random.Random) -> tuple[float, bool]:
    """Return the seconds from the kill to the end of the job, and whether the kill hit a save."""
    before, job = saved_step(folder), launch(folder, epochs)
    early = chance.random() < 0.3
    deadline = time.monotonic() + 300
    while len(job.children()) < 2 or not (early or saved_step(folder) > before):
        if job.poll() is not None or time.monotonic() > deadline:
            job.terminate()
            sys.exit(f"the job ended or hung before it could be killed; see {folder}.log")
        time.sleep(0.01)
    time.sleep(chance.uniform(0, 6 if early else 0.6))
    processes, known = [job, *job.children(recursive=True)], saved_step(folder)
    os.kill(chance.choice(job.children()).pid, signal.SIGKILL)
    killed = time.monotonic()
    while alive := [each for each in processes if running(each)]:
        if time.monotonic() - killed > LIMIT_SECONDS:
            for process in alive:
                process.kill()
            sys.exit(f"processes {[each.pid for each in alive]} outlived a kill by {LIMIT_SECONDS} s")
        time.sleep(0.01)
    seconds = time.monotonic() - killed
    if job.wait() == 0:
        sys.exit("a job that lost a rank exited with 0")
    last = Store(folder / "checkpoints").last()
    if (last.step if last else 0) < known:
        sys.exit(f"the checkpoint of step {known} was lost")
    return seconds, any(folder.glob("checkpoints/*.partial"))


def running(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return bool(process.status() != psutil.STATUS_ZOMBIE)
    return False


def finish(folder: Path, epochs: int) -> str:
    if launch(folder, epochs).wait(3600):
        sys.exit(f"the run failed; see {folder}.log")
    return str(json.loads((folder / "summary.json").read_text())["weights_sha256"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    root, chance = Path(tempfile.mkdtemp(prefix="hvdtrain-soak-")), random.Random(flags.seed)
    folder, results = root / "killed", []

    def epochs() -> int:
        # The rate is constant, so the run can be extended to stay ahead of the kills on any machine.
        return saved_step(folder) // 23 + 15

    for number in range(1, flags.kills + 1):
        results.append(kill_once(folder, epochs(), chance))
        print(
            f"kill {number}: ended in {results[-1][0]:.2f} s, saved at step {saved_step(folder)}", flush=True
        )
    total = epochs()
    killed, unbroken = finish(folder, total), finish(root / "unbroken", total)
    seconds = [each for each, _ in results]
    print(f"{len(results)} kills, {sum(hit for _, hit in results)} of them leaving a save unfinished")
    print(f"the job ended after a median of {statistics.median(seconds):.2f} s, at most {max(seconds):.2f} s")
    print(f"weights_sha256 after the kills {killed}\nweights_sha256 unbroken        {unbroken}")
    sys.exit(0 if killed == unbroken else f"the weights differ; the runs are in {root}")


if __name__ == "__main__":
    main()
