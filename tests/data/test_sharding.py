from itertools import islice

import numpy as np
import pytest

from hvdtrain.data.sharding import training_shares, validation_shares


def steps(number, *, count=23, size=1, global_batch=8, seed=1, epoch=0, consumed=0, epoch_size=None):
    """Return each step's counted (example, seed) pairs, rank after rank."""
    position = dict(seed=seed, epoch=epoch, consumed=consumed, epoch_size=epoch_size or count)
    ranks = [
        training_shares(count, rank=r, size=size, global_batch=global_batch, **position) for r in range(size)
    ]
    result = []
    for shares in islice(zip(*ranks, strict=True), number):
        assert all(1 <= len(share.examples) <= -(-global_batch // size) for share in shares)
        counted = [share for share in shares if share.counted]
        result.append([(int(e), tuple(s)) for c in counted for e, s in zip(c.examples, c.seeds, strict=True)])
        assert {e for share in shares for e in share.examples} == {e for e, _ in result[-1]}
    return result


def examples_of(some_steps):
    return [example for step in some_steps for example, _ in step]


@pytest.mark.parametrize("size", [2, 3, 5, 8, 11])
@pytest.mark.parametrize("epoch_size", [None, 9, 50])
def test_global_batches_and_seeds_are_the_same_at_any_world_size(size, epoch_size):
    assert steps(15, size=size, epoch_size=epoch_size) == steps(15, epoch_size=epoch_size)


def test_shards_are_disjoint_and_each_epoch_is_a_new_permutation():
    first, second = steps(3, size=3), steps(3, size=3, epoch=1)
    assert [len(step) for step in first] == [8, 8, 7]
    assert sorted(examples_of(first)) == sorted(examples_of(second)) == list(range(23))
    assert examples_of(first) != examples_of(second) != examples_of(steps(3, epoch=1, seed=2))


def test_an_examples_seed_depends_on_seed_and_epoch_but_not_on_the_batch():
    def seeds(number, **options):
        return dict(pair for step in steps(number, **options) for pair in step)

    assert seeds(3) == seeds(5, global_batch=5)
    assert len({*seeds(3).values(), *seeds(3, epoch=1).values(), *seeds(3, seed=2).values()}) == 3 * 23


def test_any_position_continues_the_unbroken_run():
    whole = steps(9)
    assert steps(4, epoch=1, consumed=16) == whole[5:]
    assert steps(6, consumed=23) == whole[3:]


def test_epoch_size_walks_on_through_whole_permutations():
    short = steps(10, epoch_size=10)
    assert [len(step) for step in short] == [8, 2] * 5
    assert examples_of(short)[:46] == examples_of(steps(6))
    assert steps(3, epoch_size=10, epoch=3, consumed=8) == short[7:]


def test_a_batch_may_be_larger_than_the_data():
    (step,) = steps(1, count=3, global_batch=9, epoch_size=9)
    assert sorted(example for example, _ in step) == [0, 0, 0, 1, 1, 1, 2, 2, 2]


def test_the_order_is_frozen_so_that_old_runs_resume():
    assert examples_of(steps(1)) == [15, 2, 11, 18, 13, 16, 22, 4]


@pytest.mark.parametrize("count", [1, 2, 7, 100])
@pytest.mark.parametrize("size", [1, 3, 8])
def test_validation_takes_each_example_once(count, size):
    shares = [
        share for rank in range(size) for share in validation_shares(count, rank=rank, size=size, batch=4)
    ]
    assert np.concatenate([share.examples for share in shares]).tolist() == list(range(count))
