import sys

import pytest

from tests.launch import ROOT, run_ranks


@pytest.mark.parametrize("ranks", [2, 3])
def test_the_partial_strategy_on_real_ranks(ranks):
    done = run_ranks(ranks, sys.executable, "-m", "tests.exchange.ranks_partial", cwd=ROOT, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
