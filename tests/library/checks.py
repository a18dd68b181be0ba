"""One launch for many checks. A script's `check_*` functions run on real ranks, and each is a test here."""

import contextlib
import re
import sys
import traceback
from pathlib import Path

import pytest

from hvdtrain.errors import HvdtrainError
from tests.launch import ROOT, run_ranks

SCRIPTS = Path(__file__).parent / "ranks"


def names(script):
    return re.findall(r"^def check_(\w+)", (SCRIPTS / script).read_text(), re.MULTILINE)


def launch(script, *arguments, ranks=2, engine="mpi", cwd):
    env = {"HVDTRAIN_ENGINE": engine, "PYTHONPATH": f"{cwd}:{ROOT}", "TF_CPP_MIN_LOG_LEVEL": 2}
    return run_ranks(ranks, sys.executable, SCRIPTS / script, *arguments, env=env, cwd=cwd, timeout=500)


def assert_passed(result, name):
    assert f"passed {name}\n" in result.stdout, result.stdout + result.stderr


def run_checks(namespace, allgather_object):
    """Called by a script, whose arguments may name the checks to run. One's failure spares the others."""
    for key, check in list(namespace.items()):
        name = key.removeprefix("check_")
        if name != key and name in (sys.argv[1:] or [name]):
            try:
                check()
                passed = True
            except (Exception, pytest.fail.Exception):
                print(f"failed {name}\n{traceback.format_exc()}", end="", flush=True)
                passed = False
            verdicts = None
            while verdicts is None:
                # A rank that is still in the check meets this call instead of its own, and fails too.
                with contextlib.suppress(HvdtrainError):
                    verdicts = allgather_object(passed, name=name)
            if all(verdicts):
                print(f"passed {name}\n", end="", flush=True)
