"""Which program `slurm/script.sh` gives to its launcher. `test_slurm.py` runs it on a real Slurm."""

import os
import shlex
import shutil
import subprocess

import pytest

from tests.launch import ROOT


@pytest.mark.parametrize(
    ("line", "program"),
    [
        ("plain.py", "hvdtrain run"),
        ("-u plain.py own.py", "hvdtrain run"),
        ("-q 4 -u plain.py", "hvdtrain run"),
        ("-um plain", "hvdtrain run"),
        ("-c 'import keras'", "hvdtrain run"),
        ("-W", "hvdtrain run"),
        ("own.py", "python"),
        ("-u -W ignore -Xdev own.py", "python"),
        ("-u -m own", "python"),
        ("-m hvdtrain resnet", "python"),
        ("-c 'import os; import hvdtrain'", "python"),
    ],
)
def test_only_code_that_imports_hvdtrain_is_left_to_distribute_itself(tmp_path, line, program):
    (tmp_path / "plain.py").write_text("import keras\n")
    (tmp_path / "own.py").write_text("import keras\nimport hvdtrain.keras as hvd\n")
    scripts = shutil.copytree(ROOT / "slurm", tmp_path / "slurm")
    (scripts / "site.sh").write_text("")
    (tmp_path / "scontrol").symlink_to(shutil.which("true"))
    job = {"SLURM_JOB_ID": "1", "SLURM_NTASKS": "2", "LAUNCHER": "echo", "HVDTRAIN_SLURM_DIR": str(scripts)}
    job["PATH"] = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
    command = ["bash", scripts / "script.sh", *(words := shlex.split(line))]
    done = subprocess.run(
        command, env=os.environ | job, cwd=tmp_path, capture_output=True, text=True, timeout=30
    )
    assert done.stdout == f"-np 2 --bind-to none {program} {' '.join(words)}\n", done.stderr
