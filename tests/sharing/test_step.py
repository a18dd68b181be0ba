"""What a shared step takes, and what it returns."""

import numpy as np
import tensorflow as tf

from hvdtrain.sharing import OwnRows, Results, Shard
from tests.ranks import Ranks, extra, on
from tests.sharing import harness
from tests.sharing.harness import ROWS, assert_same, check, normal

_THREE = on(extra(Ranks(3, "mpi")))


@on(Ranks(2, "mpi"), extra(Ranks(3, "mpi")))
def test_any_number_of_rows(world):
    weights = normal(3, 2)

    def function(x):
        return harness.with_gradients(lambda: tf.reduce_mean(tf.tanh(x @ weights)), [weights])

    step, _ = check(function, *(normal(rows, 3) for rows in (ROWS, 7, 3, 1)))
    assert [each.work for each in step.summaries] == [1, 1]


@_THREE
def test_ragged_sparse_and_text(world):
    def function(batch):
        x, ragged, sparse, texts, scale, nothing = batch
        dense = tf.sparse.sparse_dense_matmul(sparse, normal(3, 3)) + tf.reduce_sum(ragged, 1)[:, None]
        results = tf.RaggedTensor.from_tensor(x, ragged.row_lengths()), tf.sparse.from_dense(tf.nn.relu(x))
        return x * dense * scale, results, tf.strings.upper(texts), tf.strings.bytes_split(texts), nothing

    def batch(rows):
        x = normal(rows, 3)
        ragged = tf.RaggedTensor.from_tensor(x, np.arange(rows) % 4)
        return (
            x,
            ragged,
            tf.sparse.from_dense(tf.nn.relu(-x)),
            tf.as_string(tf.range(rows) * 7),
            x[0, 0],
            None,
        )

    check(function, batch(ROWS), batch(7))


@_THREE
def test_inputs_with_several_rows_for_each_of_anothers(world):
    def function(batch):
        return tf.reshape(batch[1], [-1, 2, 3]) * batch[0][:, None], tf.reduce_mean(tf.concat(batch, 0), 0)

    check(function, (normal(ROWS, 3), normal(2 * ROWS, 3)), (normal(4, 3), normal(8, 3)))


@_THREE
def test_a_few_labelled_rows_beside_many_unlabelled_ones(world):
    weights = normal(3, 3)

    def function(batch):
        return [tf.reduce_mean(tf.tanh(each @ weights)) for each in batch]

    step, _ = check(function, (normal(500, 3), normal(25, 3)))
    assert (step.summaries[0].work, step.summaries[0].round_trips) == (1, 1)


@_THREE
def test_frames_of_a_signal_are_shared_whatever_the_number_of_rows(world):
    weights, batch = normal(8, 8), normal(ROWS, 32)
    step, _ = check(
        lambda x: tf.reduce_sum(tf.signal.frame(x, 8, 4) @ weights), batch, spec=harness.any_rows(batch)
    )
    assert (step.summaries[0].work, step.summaries[0].round_trips) == (1, 1)


@_THREE
def test_a_trace_for_any_rank(world):
    check(lambda x: tf.reduce_mean(x * x, 0), normal(ROWS, 3), spec=tf.TensorSpec(None))


@_THREE
def test_own_rows_follow_the_shares(world):
    x = normal(12, 3)
    step = harness.shared(lambda x: (x * 2, tf.reduce_mean(x), tf.transpose(x)), shares=[1, 2, 3])
    own, mean, whole = step(x, Results.OWN_ROWS)
    assert isinstance(own, OwnRows)
    assert_same(
        (own.rows, mean, whole), (tf.split(x * 2, [2, 4, 6])[world.rank], tf.reduce_mean(x), tf.transpose(x))
    )


@_THREE
def test_estimates_cost_no_round_trip_and_a_flush_makes_them_exact(world):
    def run(wrap, *how):
        total, count = tf.Variable(tf.zeros(3)), tf.Variable(0, dtype=tf.int64)

        def function(x):
            total.assign(total + tf.reduce_sum(x, 0))
            count.assign_add(tf.reduce_sum(tf.cast(x > 0, tf.int64)) + 1)
            return total / tf.cast(count, tf.float32)

        step = wrap(function, [total, count])
        for rows in (ROWS, 7):
            step(normal(rows, 3), *how)
        if how:
            assert [each.round_trips for each in step.summaries] == [0, 0]
            step.flush()
        flushed = total.read_value(), count.read_value()
        step(normal(ROWS, 3), *how)
        return flushed, step(normal(ROWS, 3))

    found = run(
        lambda function, counts: harness.shared(function, accumulators=lambda: counts), Results.ESTIMATES
    )
    assert_same(found, run(lambda function, _: harness.alone(function)))


@_THREE
def test_an_estimate_never_chooses_a_branch(world):
    def function(x):
        return tf.cond(tf.reduce_sum(x) > 0, lambda: x / tf.reduce_max(x), lambda: x)

    x = tf.constant([-1.0, 1, 2, 3, 4])
    assert_same(harness.shared(function)(x, Results.ESTIMATES), tf.split(x / 4, [1, 2, 2])[world.rank])


@_THREE
def test_a_step_that_does_not_wait_takes_its_own_statistics(world):
    def function(x):
        fused = tf.compat.v1.nn.fused_batch_norm(x, tf.ones(3), tf.zeros(3))[0]
        return fused, (x - tf.reduce_mean(x, 0)) / tf.math.reduce_std(x, [0, 1])

    step, x = harness.shared(function, waits=False), normal(7, 2, 2, 3)
    assert_same(tuple(each.rows for each in step(x, Results.OWN_ROWS)), function(step.cut(x).own))
    assert step.summaries[0].round_trips == 0


@_THREE
def test_batches_that_stand_alone_are_averaged(world):
    seen = tf.Variable(0.0)

    def function(x):
        seen.assign_add(tf.cast(tf.size(x), tf.float32))
        return tf.reduce_mean(x)

    own = tf.fill([2, 1 + world.rank], float(world.rank))
    mean = harness.shared(function, accumulators=lambda: [seen])(
        Shard((0, 2, 4, 6), (0,), own, is_unjoined=True)
    )
    assert (float(mean), float(seen)) == (1, 12)
