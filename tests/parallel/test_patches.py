"""The table lists all that a job replaces, and each row is explained and probed."""

import errno
import os
import pkgutil
import subprocess
import sys

import keras
import pytest

from hvdtrain.errors import HvdtrainError
from hvdtrain.patches import pipelines, probes, table

COMPARE_BEFORE_AND_AFTER_INIT = """
import sys
import keras, tensorflow as tf

modules = [each for name, each in list(sys.modules.items()) if name.split(".")[0] in
           ("tensorflow", "keras", "numpy", "os", "io", "shutil", "builtins", "pathlib", "subprocess")]
classes = {id(each): each for module in modules for each in vars(module).values() if type(each) is type or
           type in type(each).__mro__}
owners = {id(each): each for each in (*modules, *classes.values())}
before = {key: dict(vars(owner)) for key, owner in owners.items()}

import hvdtrain.tensorflow as hvd
from hvdtrain.patches import table

def replaced():
    # A module gains names as it loads others. A class that gains one overrides what it has inherited.
    return {(owners[key], name) for key, old in before.items() for name, value in vars(owners[key]).items()
            if callable(value) and old.get(name, None if key in classes else value) is not value}

assert replaced() == set(), replaced()
hvd.init()
listed = {patch.target for patch in table.PATCHES}
assert replaced() == listed, replaced() ^ listed
"""


def test_every_row_has_a_hook_a_reason_and_a_probe_that_runs_at_start_up():
    run = set((probes.STEP_PROBES | probes.SCRIPT_PROBES).values())
    for patch in (*table.PATCHES, *table.FOR_OPEN_EVENTS):
        assert callable(pkgutil.resolve_name(patch.hook)), patch.name
        assert patch.reason[0].isupper() and patch.reason.endswith("."), patch.name
        assert patch.probe in run, patch.name


def test_the_table_stays_short_and_no_function_has_two_rows():
    assert len({patch.target for patch in table.PATCHES}) == len(table.PATCHES) <= 25


def test_a_missing_name_is_an_error_and_replaces_nothing():
    summary, hook = keras.Model.summary, table.PATCHES[0].hook
    rows = [table.Patch((keras.Model, name), hook, "A test.", None) for name in ("summary", "gone")]
    with pytest.raises(HvdtrainError, match=r"has no Model\.gone"):
        table.install(rows)
    assert keras.Model.summary is summary


def test_a_job_replaces_what_the_table_lists_and_nothing_else():
    command = [sys.executable, "-c", COMPARE_BEFORE_AND_AFTER_INIT]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr


def test_a_sandbox_may_refuse_the_batch_scheduling_policy(monkeypatch):
    def refuse(*arguments):
        asked.append(arguments[1])
        raise OSError(errno.EINVAL, "Invalid argument")

    asked = []
    monkeypatch.setattr(os, "sched_setscheduler", refuse)
    with pipelines.starting_batch_threads():
        pass
    assert asked == [os.SCHED_BATCH]
