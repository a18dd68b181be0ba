import json
import os
import shutil
import socket
import sys
from pathlib import Path

import pytest

from tests.data import samples
from tests.launch import run_ranks


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    top = tmp_path_factory.mktemp("hosts")
    folders, maps = samples.as_folders(top / "folders"), samples.as_map(top / "maps")
    cifar = samples.as_cifar_binary(top / "cifar")
    for number in range(300):
        samples.write(folders / f"train/cat/x{number:03}.jpg", "image")
    originals = dict(copy=folders, fewer=folders, cut=folders, labels=maps, images=maps, pixels=cifar)
    cases = {case: (original, shutil.copytree(original, top / case)) for case, original in originals.items()}
    (top / "fewer/train/ant/00.jpg").unlink()
    os.truncate(top / "cut/train/cat/x298.jpg", 2)
    samples.write(top / "labels/val_map.txt", (maps / "val_map.txt").read_text().replace("\t0", "\t1"))
    shutil.rmtree(top / "images/images")
    batch = top / "pixels/cifar-10-batches-bin/data_batch_5.bin"
    batch.write_bytes(batch.read_bytes()[:-4] + b"edit")
    cases |= dict(shared=(folders, folders), missing=(folders, top / "nowhere"), format=(folders, cifar))
    script, result = Path(__file__).with_name("ranks.py"), top / "result.json"
    job = run_ranks(3, sys.executable, script, json.dumps(cases, default=str), result)
    assert job.returncode == 0, job.stderr
    return json.loads(result.read_text())


def test_one_rank_lists_a_shared_folder(outcomes):
    assert [outcome["builds"] for outcome in outcomes["shared"]] == [1, 0, 0]
    assert len({outcome["fingerprint"] for outcome in outcomes["shared"]}) == 1


def test_a_copy_at_another_path_is_read_from_there(outcomes):
    assert [Path(outcome["first"]).parts[-4] for outcome in outcomes["copy"]] == [
        "folders",
        "folders",
        "copy",
    ]
    assert {outcome["fingerprint"] for outcome in outcomes["copy"]} == {outcomes["shared"][0]["fingerprint"]}


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        ("missing", "nowhere does not exist"),
        ("fewer", "it has 311 training"),
        ("cut", "x298.jpg has 2 bytes here but has 5 bytes"),
        ("labels", "names, labels or contents differ"),
        ("images", "names, labels or contents differ"),
        ("pixels", "names, labels or contents differ"),
        ("format", "the data's format"),
    ],
)
def test_a_host_whose_data_differ_is_named_on_every_rank(outcomes, case, reason):
    (message,) = set(outcomes[case])
    assert f"rank 2 on {socket.gethostname()}" in message and reason in message
