"""Run many training commands in one launch, because starting TensorFlow costs more than they do."""

import contextlib
import csv
import io
import json
import shlex
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from hvdtrain.checkpoint import Store
from tests.launch import ROOT, run_ranks

TINY = str(Path(__file__).with_name("tiny.py"))


@dataclass
class Run:
    """A run folder, with what the last command on it said and returned."""

    folder: Path
    status: int = 0
    output: str = ""

    @property
    def summary(self):
        return json.loads((self.folder / "summary.json").read_text())

    def table(self, name="metrics"):
        with (self.folder / f"{name}.csv").open() as file:
            return list(csv.DictReader(file))

    def column(self, name, table="metrics"):
        return np.array([float(row[name]) for row in self.table(table)])

    def arrays(self, part="shared"):
        return Store(self.folder / "checkpoints").last().read(part)

    def weights(self):
        return np.concatenate([a.ravel() for name, a in sorted(self.arrays().items()) if "model/" in name])


def run_jobs(ranks, folder, jobs, timeout=400):
    """`jobs` maps a run folder's name to `RECIPE flags`. The key `a>b` resumes a copy of a, named b."""
    environment = {"PYTHONPATH": ROOT}
    done = run_ranks(
        ranks, sys.executable, __file__, json.dumps(jobs), timeout=timeout, cwd=folder, env=environment
    )
    assert done.returncode == 0, done.stdout + done.stderr
    results = json.loads((folder / "results.json").read_text())
    return {name: Run(folder / name, *result) for name, result in results.items()}


def _main(world):
    from hvdtrain.cli.train import parse_training, run_training
    from hvdtrain.cluster import signals
    from hvdtrain.cluster.world import is_agreed
    from hvdtrain.errors import HvdtrainError
    from hvdtrain.reporting import logs

    results = {}
    for key, command in json.loads(sys.argv[1]).items():
        source, _, name = key.rpartition(">")
        if source and world.is_chief:
            shutil.copytree(source, name)
        recipe, *flags = shlex.split(command)
        argv = [f"{TINY}:{recipe}", *flags, "--output-dir", name]
        signals._received = False
        logs.to_console(world.rank)
        with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.redirect_stderr(output):
            try:
                status = run_training(world, argv[0], *parse_training(argv))
            except HvdtrainError as error:
                assert is_agreed(error), error
                status = error.exit_code
                print(error)
        assert len(set(world.allgather(status))) == 1
        results[name] = (status, output.getvalue())
    if world.is_chief:
        Path("results.json").write_text(json.dumps(results))
    return 0


if __name__ == "__main__":
    from hvdtrain import cluster

    sys.exit(cluster.run(_main))
