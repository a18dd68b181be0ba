import contextlib
import io
from collections import Counter
from dataclasses import replace
from ipaddress import IPv4Interface
from unittest import mock

import pytest

from hvdtrain.cluster.network import Interface, shared_network
from hvdtrain.doctor.advice import collect_findings, compression_advice, launch_lines
from hvdtrain.doctor.facts import Host, Stack
from hvdtrain.exchange.formats import FORMATS
from tests.launch import HVDTRAIN, run_ranks
from tests.ranks import Ranks


def interfaces(*specs):
    return [Interface(name, IPv4Interface(address), *speed) for name, address, *speed in specs]


def host(name="a", **changes):
    healthy = Host(
        name=name,
        python="/venv/bin/python",
        versions={"python": "3.11.7", "tensorflow": "2.22.0", "horovod": "0.28.1"},
        mpi="Open MPI 4.1.4",
        mpirun="/usr/bin/mpirun",
        mpirun_version="Open MPI 4.1.4",
        horovodrun="/venv/bin/horovodrun",
        cpus=8,
        interfaces=interfaces(("eth0", f"10.0.0.{ord(name)}/24")),
        expects_gpus=False,
        stack=Stack([], False),
    )
    return replace(healthy, **changes)


def test_the_fastest_real_network_that_joins_all_hosts_wins():
    hosts = [
        interfaces(
            ("docker0", f"172.17.0.{n}/16", 10000),
            ("tun0", f"10.8.0.{n}/24", 10000),
            ("eth0", f"10.0.0.{n}/24", 1000),
            ("eth1", f"10.1.0.{n}/24", 5000),
            ("eth2", "192.168.0.1/24", 9000),
        )
        for n in (1, 2)
    ]
    assert [each.name for each in shared_network(hosts)] == ["eth1", "eth1"]
    assert [each.name for each in shared_network([each[:2] for each in hosts])] == ["tun0", "tun0"]
    assert shared_network([each[:1] for each in hosts]) == []


def test_the_launch_line_uses_a_subnet_where_the_names_differ():
    a = host("a", interfaces=interfaces(("eno1", "10.0.0.1/24"), ("docker0", "172.17.0.1/16")))
    assert launch_lines([a, host("b")], Counter(a=4, b=4), launched=True) == [
        "mpirun -np 8 -H a:4,b:4 --bind-to none --mca btl_tcp_if_include 10.0.0.0/24 hvdtrain resnet"
    ]


@pytest.mark.parametrize(
    ("changes", "words", "fatal"),
    [
        ({"mpirun_version": "MPICH 4.3.0"}, "separate worlds", False),
        ({"stack": Stack(error="Illegal instruction")}, "TensorFlow does not load (Illegal", True),
        ({"stack": Stack([], error="undefined symbol")}, "hvdtrain build-horovod", False),
        ({"stack": Stack(["H100"], False, nccl_problem="NCCL does not load")}, "host memory", False),
        ({"stack": Stack(["V100"], error="CUDNN_STATUS_ARCH_MISMATCH", computes=False)}, "cuda-v100", True),
        ({"expects_gpus": True}, "TF_CPP_MAX_VLOG_LEVEL=1", True),
        ({"expects_gpus": True}, "TensorFlow sees none", True),
        ({"versions": {**host().versions, "tensorflow": "2.21.0"}}, "2.21.0, but 2.22.0 on a", True),
        ({"versions": {**host().versions, "python": "3.11.9"}}, "3.11.9, but 3.11.7 on a", False),
    ],
)
def test_each_trap_is_found_on_its_host(changes, words, fatal):
    (finding,) = collect_findings([host("a"), host("b", **changes)], Counter(a=1, b=1))
    assert finding.text.startswith("b: ")
    assert words in finding.text
    assert finding.fatal == fatal


@pytest.mark.parametrize(
    ("version", "noted"), [("2.18.0", False), ("2.22.7+nv1", False), ("2.100.0rc1", True)]
)
def test_a_version_newer_than_any_tested_gets_a_note(version, noted):
    findings = collect_findings([host(versions={**host().versions, "tensorflow": version})], Counter(a=1))
    assert [(version in each.text, each.fatal) for each in findings] == [(True, False)] * noted


@pytest.mark.parametrize(
    ("mpi", "words"),
    [("Open MPI 4.1.4", "-x NCCL_SOCKET_IFNAME=eth0"), ("MPICH 4.3.0", "-genv NCCL_SOCKET_IFNAME eth0")],
)
def test_with_gpus_the_launch_line_names_the_network_for_nccl(mpi, words):
    networks = [interfaces(("eth0", f"10.0.0.{n}/24"), ("docker0", "172.17.0.1/16")) for n in (1, 2)]
    for gpus in (True, False):
        hosts = [
            host(n, mpi=mpi, interfaces=i, expects_gpus=gpus) for n, i in zip("ab", networks, strict=True)
        ]
        assert (words in launch_lines(hosts, Counter(a=1, b=1), launched=True)[-1]) == gpus


@pytest.mark.parametrize(("gigabits", "flags"), [(100, "none"), (5, "fp16"), (1, "-q 4"), (0.1, "rotated")])
def test_a_slower_link_gets_fewer_bits(gigabits, flags):
    assert f"{flags}. At" in compression_advice(gigabits * 1e9 / 8, 8, 2)


def test_under_a_launcher_it_checks_a_sum_and_reports_once():
    result = run_ranks(3, HVDTRAIN, "doctor", "--quick")
    assert (result.returncode, result.stderr) == (0, "")
    for words in ("Host ", "allreduce   correct", "Gbit/s each way", "mpirun -np 3"):
        assert result.stdout.count(words) == 1


def test_alone_and_with_no_mpi_it_says_how_to_get_one():
    result = run_ranks(1, HVDTRAIN, "doctor", "--quick", launcher=None, env={"MPI4PY_LIBMPI": "/nonexistent"})
    assert (result.returncode, result.stderr) == (0, "")
    assert "no MPI library" in result.stdout


def test_a_tensorflow_that_crashes_is_a_finding(tmp_path):
    (tmp_path / "tensorflow.py").write_text("import os; os.write(2, b'needs AVX'); os._exit(132)")
    result = run_ranks(1, HVDTRAIN, "doctor", launcher=None, env={"PYTHONPATH": tmp_path})
    assert result.returncode == 1
    assert "TensorFlow does not load (needs AVX)" in result.stdout


@pytest.mark.slow
def test_it_loads_the_real_tensorflow():
    result = run_ranks(2, HVDTRAIN, "doctor", env={"CUDA_VISIBLE_DEVICES": "-1"})
    assert (result.returncode, result.stderr) == (0, "")
    assert "GPUs        none" in result.stdout


@pytest.mark.slow
@pytest.mark.horovod
def test_the_self_test_passes_each_engine_and_format():
    result = run_ranks(4, HVDTRAIN, "doctor", "--self-test", timeout=400)
    assert result.returncode == 0, result.stdout + result.stderr
    rows = [line.split()[:2] for line in result.stdout.splitlines() if line.endswith(" ok")]
    assert rows == [[engine, wire] for engine in ("mpi", "nccl", "horovod") for wire in FORMATS]


def _with_a_rank_that_sends_zeros(world):
    from hvdtrain.cli.doctor import _self_test
    from hvdtrain.doctor import self_test
    from hvdtrain.parallel.tensorflow import engines

    def update(values, apply):
        return real([each * (world.rank == 0) for each in values], apply)

    real, output = self_test.Update, io.StringIO()
    with (
        mock.patch.multiple(self_test, Update=update, FORMATS={"none": FORMATS["none"], "q4": FORMATS["q4"]}),
        mock.patch.object(engines, "horovod_problem", lambda: "it is absent"),
        contextlib.redirect_stdout(output),
    ):
        return _self_test(world), output.getvalue()


@pytest.mark.extra
def test_the_self_test_fails_on_a_wrong_sum():
    (status, output), _ = Ranks(2, "mpi").call(_with_a_rank_that_sends_zeros)
    assert (status, output.count("FAILED\n")) == (1, 4), output
    assert "nccl     q4" in output
    assert "horovod  not tried" in output


def test_bad_usage_is_reported_once():
    result = run_ranks(2, HVDTRAIN, "doctor", "--stall-timeout", "nan")
    assert (result.returncode, result.stderr.count("--stall-timeout: expected a time")) == (2, 1)


@pytest.mark.parametrize("setting", ["btl_tcp_if_include", "btl_tcp_if_exclude"])
def test_the_user_s_or_the_site_s_choice_of_network_counts(monkeypatch, tmp_path, setting):
    a = host("a", interfaces=interfaces(("eno1", "10.0.0.1/24"), ("docker0", "172.17.0.1/16")))
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".openmpi").mkdir()
    (tmp_path / ".openmpi/mca-params.conf").write_text(f"# ours\n{setting} = ib0\n")
    assert "btl_tcp" not in launch_lines([a, host("b")], Counter(a=4, b=4), launched=True)[0]
