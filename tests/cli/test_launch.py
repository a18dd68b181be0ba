"""`hvdtrain launch` on this host. `tests/launchers/test_supervisor.py` has it lose other hosts."""

import json
import os
import subprocess
import sys
import uuid
from contextlib import closing

import pytest

from hvdtrain.cli.launch import parse_job
from hvdtrain.doctor.facts import examine_host
from hvdtrain.errors import InputError
from hvdtrain.masking import masked_command
from hvdtrain.supervisor import mpirun
from hvdtrain.supervisor.environment import names_to_pass
from hvdtrain.supervisor.pool import Pool, next_cool_down
from testbed.hosts import wait_until
from tests.launch import HVDTRAIN, run_to_end, start_ranks


@pytest.mark.parametrize(
    "text",
    [
        "a slots=4\nb slots=2\n",
        "\ufeff# the lab\r\n\r\na:4\r\nb : 2  # old\r\n",
        "a\tSLOTS = 4 max_slots=8\rb\rb",
    ],
)
def test_a_hostfile_however_it_was_saved(tmp_path, text):
    (tmp_path / "hosts").write_bytes(text.encode())
    assert parse_job(["--hostfile", str(tmp_path / "hosts"), "--", "true"]).slots == {"a": 4, "b": 2}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("-H a:4 hvdtrain resnet", "give the command after --"),
        ("-H a:0 -- true", "-H: expected HOST"),
        ("-H a,-oProxyCommand=x -- true", "-H: expected HOST"),
        ("-H a,b --min-hosts 3 -- true", "lists 2 hosts"),
        ("--hostfile /dev/zero -- true", "over the limit"),
        ("-H localhost -- no-such-program", "no-such-program is not a program"),
    ],
)
def test_bad_usage_is_named(line, message):
    with pytest.raises(InputError, match=message):
        parse_job(line.split())


@pytest.mark.parametrize(
    ("variables", "travels"),
    [
        ("XLA_FLAGS=--a NVIDIA_TF32_OVERRIDE=0 CUDA_DEVICE_ORDER=PCI_BUS_ID PATH=/bin MY_OWN=1", True),
        (
            "AWS_PROFILE=a GOOGLE_CLOUD_PROJECT=a FSSPEC_S3={} WANDB_API_KEY=a MLFLOW_RUN_ID=a HF_TOKEN=a",
            True,
        ),
        ("https_proxy=http://proxy:3128 no_proxy=localhost", True),
        ("https_proxy=http://me:word@127.0.0.1:3128/ ALL_PROXY=socks5://localhost:1080", False),
        ("HOME=/a TMPDIR=/a SSH_AUTH_SOCK=/a NVIDIA_VISIBLE_DEVICES=all BASH_FUNC_module%%=()", False),
        ("CUDA_VISIBLE_DEVICES=2,3 ROCR_VISIBLE_DEVICES=", True),
        ("CUDA_VISIBLE_DEVICES=0,GPU-5f3c", False),
        ("CUDA_VISIBLE_DEVICES=MIG-5f3c", False),
        ("CUDA_VISIBLE_DEVICES=2,3 SLURM_JOB_ID=7", False),
    ],
)
def test_variables_travel_unless_they_are_particular_to_this_host(variables, travels):
    env = dict(each.split("=") for each in variables.split())
    assert names_to_pass(env) == (sorted(env) if travels else [])


def test_hiding_the_gpus_holds_on_all_hosts_under_a_scheduler_too():
    assert names_to_pass({"CUDA_VISIBLE_DEVICES": "-1", "SLURM_JOB_ID": "7"}) == ["CUDA_VISIBLE_DEVICES"]


def test_only_names_go_on_the_command_line_and_the_users_flags_come_first():
    env = {"A": "1", "B": "2", "C": "3", "HOME": "/a"}
    assert mpirun.passing_flags(env, ["-x", "B=4"], is_open_mpi=True) == ["-x", "A", "-x", "C"]
    assert mpirun.passing_flags(env, ["-genv", "B", "4"], is_open_mpi=False) == ["-genvlist", "A,C"]
    assert mpirun.passing_flags(env, ["-genvnone"], is_open_mpi=False) == []


def test_a_secret_in_the_users_flags_stays_out_of_the_log():
    words = ["-x", "HF_TOKEN=word", "-genv", "WANDB_API_KEY", "word", "-genv", "A", "1"]
    assert " ".join(masked_command(words)) == "-x HF_TOKEN=*** -genv WANDB_API_KEY *** -genv A 1"


def launch(folder, *command):
    done = run_to_end(1, [HVDTRAIN, "launch", "-H", "localhost:2", "--", *command], launcher=None, cwd=folder)
    assert done.survivors == []
    events = (folder / "hvdtrain-launch.jsonl").read_text().splitlines()
    return done, [json.loads(line)["event"] for line in events]


@pytest.mark.extra
def test_the_commands_words_reach_each_rank_as_they_are(tmp_path):
    done, events = launch(tmp_path, sys.executable, "-c", "import sys; print(sys.argv[1:])", "$(a b);_c")
    assert (done.returncode, events) == (0, ["launched", "ended"])
    assert done.stdout.count("['$(a b);_c']") == 2


@pytest.mark.extra
def test_a_usage_error_is_not_tried_again(tmp_path):
    done, events = launch(tmp_path, "hvdtrain", "resnet", "--epoks", 3)
    assert (done.returncode, events) == (2, ["launched", "failed", "gave_up"])
    assert "would be refused too: unknown argument --epoks" in done.stderr


@pytest.mark.extra
def test_two_launches_without_progress_end_it(tmp_path):
    done, events = launch(tmp_path, "false")
    assert (done.returncode, events.count("launched")) == (1, 2)
    assert "two launches in a row saved nothing" in done.stderr


def test_the_cool_down_doubles_until_the_host_has_stayed():
    waits = [0]
    for stayed in (5, 5, 1000, 2400, 5):
        waits.append(next_cool_down(60, waits[-1], stayed))
    assert waits[1:] == [60, 120, 240, 60, 120]
    assert next_cool_down(60, 5 * 3600, 5) == 6 * 3600


def test_hosts_and_settings_are_read_as_mpirun_reads_them(tmp_path, monkeypatch):
    (tmp_path / "hosts").write_text("a\nme@b max_slots=8\n")
    job = parse_job(
        ["--hostfile", str(tmp_path / "hosts"), "--mpi-args=--mca plm_rsh_args '-p 2222'", "--", "true"]
    )
    assert (dict(job.slots), job.remote_shell[-2:]) == ({"a": 0, "me@b": 8}, ["-p", "2222"])
    monkeypatch.setenv("OMPI_MCA_plm_rsh_args", "-p 23")
    assert mpirun.remote_shell([])[1:] == ["-T", "-o", "BatchMode=yes", "-p", "23"]


def test_other_hosts_are_reached_by_the_program_that_mpirun_uses(tmp_path, monkeypatch):
    (enter := tmp_path / "enter").write_text('#!/bin/sh\necho "$1 $2" > "$0.log"; shift 2; exec sh -c "$*"\n')
    enter.chmod(0o755)
    monkeypatch.setenv("OMPI_MCA_plm_rsh_agent", f"no-such-shell : {enter} --quiet")
    shell = parse_job(["-H", "box", "--", "true"]).remote_shell
    settings = {"supervisor": uuid.uuid4().hex, "folder": "", "program": "true"}
    with closing(Pool(["box"], settings, 30, 60, lambda name, reason: pytest.fail(reason), shell)) as pool:
        pool.probe()
        assert [each.name for each in pool.ready()] == ["box"]
    assert (tmp_path / "enter.log").read_text() == "--quiet box\n"
    assert mpirun.remote_shell(["--mca", "plm_ssh_agent", str(enter)]) == [str(enter)]
    assert mpirun.remote_shell(["-launcher-exec", str(enter)]) == [str(enter)]
    with pytest.raises(InputError, match="no-such-shell, by which mpirun reaches the other hosts"):
        mpirun.remote_shell(["--mca", "orte_rsh_agent", "no-such-shell"])


@pytest.mark.extra
def test_a_bare_host_gets_its_cores_and_a_dropped_login_ends_nothing(tmp_path):
    (tmp_path / "hosts").write_text("localhost\n")
    wait = "touch began; while [ ! -e go ]; do sleep 0.1; done; echo lost; echo x >> ended"
    terminal, login = os.openpty()
    command = ["setsid", "--ctty", HVDTRAIN, "launch", "--hostfile", "hosts", "--", "sh", "-c", wait]
    with subprocess.Popen(command, cwd=tmp_path, stdin=login, stdout=login, stderr=login) as job:
        try:
            wait_until((tmp_path / "began").exists, "the ranks")
            os.close(login)
            os.close(terminal)
            wait_until(lambda: "hung_up" in (tmp_path / "hvdtrain-launch.jsonl").read_text(), "the hang-up")
        finally:
            (tmp_path / "go").touch()
        assert job.wait(60) == 0
    is_open_mpi = "Open" in subprocess.run(["mpirun", "--version"], capture_output=True, text=True).stdout
    assert (tmp_path / "ended").read_text().count("x") == (
        examine_host(with_tensorflow=False).cores if is_open_mpi else 1
    )


@pytest.mark.extra
@pytest.mark.parametrize(("status", "left"), [(0, 2), (2, 0)])
def test_a_commands_children_outlive_it_unless_its_launch_has_failed(tmp_path, status, left):
    code = (
        "from subprocess import *\nfor detached in (False, True):\n"
        "    Popen(['sleep', '60'], stdout=DEVNULL, stderr=DEVNULL, start_new_session=detached)\n"
        f"exit({status})"
    )
    line = (HVDTRAIN, "launch", "-H", "localhost:1", "--", sys.executable, "-c", code)
    with start_ranks(1, *line, launcher=None, cwd=tmp_path) as job:
        assert job.wait().returncode == status
        assert len(job.survivors(0.5 if left else 30)) == left
