import sys

import pytest

from tests.launch import ROOT, run_ranks


def run(ranks, cores, mode):
    return run_ranks(
        ranks, sys.executable, "-m", "tests.exchange.ranks_numpy", cores, mode, cwd=ROOT, timeout=240
    )


@pytest.mark.parametrize(
    ("ranks", "cores", "mode"),
    [
        (1, 1, "ring"),
        (2, 1, "all"),
        (3, 2, "all"),
        (5, 1, "ring"),
        pytest.param(5, 1, "all", marks=pytest.mark.slow),
    ],
)
def test_ring_and_stripes(ranks, cores, mode):
    result = run(ranks, cores, mode)
    assert result.returncode == 0 and result.stdout.count("checked") == ranks, result.stderr


@pytest.mark.parametrize("hosts", ["abaa", pytest.param("abcab", marks=pytest.mark.slow)])
def test_ranks_of_a_host_add_up_before_compressing(hosts):
    """Real ranks, which are told that they lie on these hosts."""
    result = run(len(hosts), 1, f"hosts={hosts}")
    assert result.returncode == 0 and result.stdout.count("checked") == len(hosts), result.stderr


@pytest.mark.parametrize("cores", [1, 2])
def test_an_error_in_the_polling_thread_or_a_codec_thread_ends_the_job(cores):
    result = run(2, cores, "fail")
    assert result.returncode == 1
    assert "rank 1 on" in result.stderr and "q4 needs a residual of shape" in result.stderr
