"""Each rank's own state, on real ranks whose folders differ as those of hosts do."""

import shutil
import threading
from contextlib import nullcontext
from pathlib import Path
from unittest import TestCase, mock

import numpy as np
import pytest

from hvdtrain.checkpoint import Checkpoints, State, Store
from hvdtrain.errors import HvdtrainError
from tests.ranks import Ranks, on

pytestmark = on(Ranks(3))


def saved(world, folder, steps=(1,)):
    checkpoints, own = Checkpoints(world, Path(folder), keep=2), np.full(10, world.rank + 1.0)
    for step in steps:
        state = State({"w": np.ones(2)}, {"x": own, "residual/0": own}, {"private": own})
        checkpoints.save(step, state, {}, layout={"wire": "a"})
    checkpoints.wait()
    world.barrier()
    return checkpoints


def restored(checkpoints, wire="a"):
    return {name: array[0] for name, array in checkpoints.restore(checkpoints.find(), {"wire": wire}).items()}


def own_values(world):
    return {"w": 1} | dict.fromkeys(["x", "residual/0", "private"], world.rank + 1)


def logged(world):
    return TestCase().assertLogs("hvdtrain") if world.is_chief else nullcontext()


def test_a_rank_keeps_its_state_on_its_own_host_and_prunes_it(world):
    with mock.patch.object(type(world), "send") as send:
        checkpoints = saved(world, f"host-{world.rank}", steps=(1, 2, 3))
        assert restored(checkpoints) == own_values(world)
    assert not send.called
    files = sorted(str(path.relative_to("host-2")) for path in Path("host-2").rglob("*.*"))
    assert files == ["rank-2/step-00000002.safetensors", "rank-2/step-00000003.safetensors"]


@pytest.mark.parametrize("fate", ["lost", "damaged", "of another run"])
def test_rank_0s_part_is_enough(world, fate):
    checkpoints, path = saved(world, f"host-{world.rank}"), Path("host-2/rank-2/step-00000001.safetensors")
    if world.rank == 2 and fate == "of another run":
        Store(Path("host-2")).write_rank_part(1, "rank-2", {"x": np.zeros(10)})
    elif world.rank == 2:
        path.unlink() if fate == "lost" else path.write_bytes(path.read_bytes()[:-1])
    with logged(world) as heard:
        assert restored(checkpoints) == {"w": 1, "x": 1}
    assert not world.is_chief or "the state of rank 2" in str(heard.output)


def test_another_layout_gets_the_mean_from_a_shared_folder(world):
    assert restored(saved(world, "shared"), "b") == {"w": 1, "x": 2, "residual/0": 2}


def test_a_folder_that_was_shared_resumes_exactly_from_rank_0s_host(world):
    saved(world, "shared")
    world.on_chief(lambda: shutil.move("shared", "host-0"))
    assert restored(Checkpoints(world, Path(f"host-{world.rank}"))) == own_values(world)


def test_a_rank_that_cannot_write_sends_its_state(world):
    with logged(world) as heard:
        checkpoints = saved(world, "/dev/null/no" if world.rank == 1 else f"host-{world.rank}", (1, 2))
    assert restored(checkpoints) == own_values(world)
    assert not world.is_chief or str(heard.output).count("sends its state to rank 0") == 1


def test_a_save_returns_before_the_disk_is_written_and_its_failure_is_not_lost(world):
    checkpoints, may_write = saved(world, "shared"), threading.Event()

    def write(*arguments):
        assert may_write.wait(30)
        raise HvdtrainError("the disk is full")

    with mock.patch.object(Store, "write", write):
        checkpoints.save(2, State({"w": np.zeros(2)}), {}, layout={"wire": "a"})
        checkpoints.check()
        may_write.set()
        with pytest.raises(HvdtrainError, match="full") if world.is_chief else nullcontext():
            checkpoints.wait()
    assert restored(checkpoints) == own_values(world)
