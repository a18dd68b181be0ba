"""Run ranks.py. Faulty jobs spend their time waiting, so a module starts all of its own at once."""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.launch import start_ranks

SCRIPT = Path(__file__).with_name("ranks.py")


def command(fault="none", where="nowhere", rank=1, stall_timeout=300):
    return [sys.executable, SCRIPT, fault, where, rank, stall_timeout]


def run_to_end(size, argv):
    """Return the job's result, with the processes that outlived it as `survivors`."""
    with start_ranks(size, *argv) as job:
        result = job.wait(120)
        result.survivors = job.survivors()
        return result


def run_together(commands, size=3):
    """Run a dictionary of commands, and return a future for each."""
    with ThreadPoolExecutor(9) as pool:
        return {name: pool.submit(run_to_end, size, argv) for name, argv in commands.items()}


def the_error(result):
    """Check that the job failed, left nothing behind and printed one error. Return that error onwards."""
    assert result.returncode != 0, result.stderr
    assert result.survivors == []
    assert result.stderr.count("hvdtrain: error: ") == 1, result.stderr
    return result.stderr.partition("hvdtrain: error: ")[2]
