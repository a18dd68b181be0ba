"""A run folder in a bucket."""

import json
import sys

import numpy as np
import pytest

from hvdtrain.checkpoint import cloud
from hvdtrain.errors import InputError
from tests.launch import HVDTRAIN, ROOT, run_ranks
from tests.launchers.runs import succeeded
from tests.library.bucket import serving


@pytest.mark.extra
def test_a_run_resumes_from_the_bucket_on_another_machine(tmp_path):
    pytest.importorskip("s3fs")
    with serving() as (objects, env):

        def run(ranks, name):
            (folder := tmp_path / name).mkdir()
            command = (
                "run",
                "--output-dir",
                "s3://bucket/run",
                ROOT / "tests/scripts/long_fit.py",
                "w.npy",
                0,
            )
            succeeded(done := run_ranks(ranks, HVDTRAIN, *command, cwd=folder, env=env))
            assert [each.name for each in folder.iterdir()] == ["w.npy"]
            return np.load(folder / "w.npy"), done.stdout + done.stderr

        unbroken, _ = run(2, "first")
        # A job that is refused for its flags changes nothing, and so could end no job that is running.
        objects["run/checkpoints/"] = b""  # A console marks a folder so.
        before, command = (
            dict(objects),
            ("cifar-cnn", "--dataset", "digits", "--output-dir", "s3://bucket/run"),
        )
        refused = run_ranks(1, HVDTRAIN, *command, cwd=tmp_path, env=env)
        assert refused.returncode == 2 and "holds a different run" in refused.stderr and objects == before
        assert json.loads(objects.pop("run/summary.json"))["status"] == "complete"
        del objects["run/model.keras"], objects["run/checkpoints/step-00000120/manifest.json"]
        resumed, said = run(1, "second")
        assert "Resuming from step 110" in said and {"run/model.keras", "run/summary.json"} <= objects.keys()
    np.testing.assert_allclose(resumed, unbroken, atol=1e-4)


def test_without_the_extra_or_with_another_scheme_it_is_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "fsspec", None)
    with pytest.raises(InputError, match=r"pip install 'hvdtrain\[gcs\]'"):
        cloud.Mirror("gs://bucket/run")
    with pytest.raises(InputError, match="knows only gs:// and s3://"):
        cloud.Mirror("ftp://host/run")
