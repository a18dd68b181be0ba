import subprocess
import sys

import pytest

from hvdtrain.cluster.world import name_ranks, ring_order
from tests.launch import run_ranks

COLLECTIVES = """
import sys
import numpy as np
import pytest
from hvdtrain import cluster
from hvdtrain.errors import HvdtrainError, InputError

def refuse():
    raise InputError("no such file")

def main(world):
    rank, size, last = world.rank, world.size, world.size - 1
    assert (size, rank) == (int(sys.argv[1]), cluster.launched_rank())
    assert (world.local_rank, world.local_size, world.ring) == (rank, size, tuple(range(size)))
    assert world.allgather({"rank": rank}) == [{"rank": r} for r in range(size)]
    assert world.gather(rank) == (list(range(size)) if world.is_chief else [])

    large = np.arange(5_000_000, dtype=np.float32)
    copy = world.broadcast(large if world.is_chief else None)
    assert np.array_equal(copy, large) and copy.flags.writeable
    if rank > 0:
        world.send({"state": large + rank}, 0)
    else:
        for source in reversed(range(1, size)):
            assert np.array_equal(world.receive(source)["state"], large + source)

    assert world.on_chief(lambda: rank) == 0
    with pytest.raises(InputError, match="^no such file$"):
        world.on_chief(refuse)
    with pytest.raises(InputError, match="^no such file$"), world.raise_together():
        refuse()
    world.require_same({"depth": 20})
    if size > 1:
        message = f"^rank {last} on {world.host}: disk full$"
        with pytest.raises(HvdtrainError, match=message), world.raise_together():
            if rank == last:
                raise HvdtrainError("disk full")
        with pytest.raises(InputError) as caught:
            world.require_same({"seed": 1, "depth": 32 if rank == last else 20, **({"x": 1} if rank else {})})
        assert f"but 32 (rank {last} on {world.host})" in str(caught.value)
        assert "x: missing (rank 0" in str(caught.value) and "seed" not in str(caught.value)

    for name in ("second", "first"):
        world.on_shutdown(lambda name=name: world.is_chief and print(name))
    return 0

sys.exit(cluster.run(main))
"""


@pytest.mark.parametrize(("size", "launcher"), [(1, None), (1, "mpirun"), (3, "mpirun")])
def test_collectives(size, launcher):
    result = run_ranks(size, sys.executable, "-c", COLLECTIVES, size, launcher=launcher)
    assert (result.returncode, result.stderr, result.stdout) == (0, "", "first\nsecond\n")


def test_importing_starts_nothing():
    code = "import sys, hvdtrain.cluster; assert not {'mpi4py.MPI', 'tensorflow', 'numpy'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)


def test_the_ring_visits_each_host_once():
    assert ring_order(("b", "a", "b", "c", "a")) == (0, 2, 1, 4, 3)


def test_ranks_are_named_by_host():
    assert name_ranks([5, 0, 2, 3, 4], tuple("abbbba")) == "ranks 0,5 on a, ranks 2-4 on b"
