"""Run on every rank by test_gradients.py: the exchange and the collectives under TensorFlow."""

import dataclasses
import sys
import time
from unittest import mock

import numpy as np

from hvdtrain import cluster
from hvdtrain.exchange import engines
from hvdtrain.exchange.codecs import WIRES
from hvdtrain.exchange.engines import open_engine
from tests.exchange.samples import (
    SHAPES,
    TOLERANCE,
    assert_same_everywhere,
    gradients,
    relative_error,
    true_sum,
)


def check_wire(world, engine, wire):
    exchange = GradientExchange(engine, SHAPES, wire, controls=2)
    graph = tf.function(exchange.sum)

    def step(number, *, exact=False, control=1.0, poison=None, run=graph):
        given = gradients(world.rank, number)
        if poison is not None and world.rank == world.size - 1:
            given[poison].flat[-1 if poison else 0] = np.inf
        controls = tf.constant([world.rank + 2.0**20, control])
        sums, controls, finite = run([tf.constant(x) for x in given], controls, tf.constant(exact))
        assert controls[0] == sum(range(world.size)) + world.size * 2**20
        assert bool(finite) == (poison is None), (wire, number)
        return sums

    held = [step(number) for number in range(3)]  # later steps must not overwrite earlier sums
    assert_same_everywhere(world, held)
    for number, sums in enumerate(held):
        assert [x.shape for x in sums] == SHAPES
        assert relative_error(sums, true_sum(world.size, [number])) <= TOLERANCE[exchange.wire], wire
    if wire.startswith("q"):
        unsent = [sum(parts) for parts in zip(*world.allgather(exchange.residual()), strict=True)]
        accounted = [sum(parts) for parts in zip(*held, unsent, strict=True)]
        assert relative_error(accounted, true_sum(world.size, range(3))) < 1e-12, wire

    state, residual = {name: x.copy() for name, x in exchange.state().items()}, exchange.residual()
    expected = step(3)
    for restore in (lambda: exchange.load_state(state), lambda: exchange.load_residual(residual)):
        restore()
        for again, first in zip(step(3), expected, strict=True):
            np.testing.assert_array_equal(again, first)
    if wire in ("none", "q4"):
        exchange.load_state(state)
        assert relative_error(step(3, run=exchange.sum), expected) < 1e-6

    before, sent = exchange.residual(), exchange.meter.bytes_sent
    assert relative_error(step(4, exact=True), true_sum(world.size, [4])) < 1e-12
    exact_bytes = sum(world.allgather(exchange.meter.bytes_sent - sent))
    assert abs(exact_bytes - 8 * (world.size - 1) * (sum(x.size for x in before) + 2)) <= 4 * world.size
    assert all((a == b).all() for a, b in zip(before, exchange.residual(), strict=True))

    step(5, control=np.nan)
    for poison in (0, len(SHAPES) - 1):  # one in a coded block, one in a value that travels exactly
        step(6, poison=poison)
        assert not any(x.any() for x in exchange.residual())
    step(7)


def check_collectives(world, engine):
    rank, size = world.rank, world.size

    def all_three(x, rows):
        return (
            collectives.allreduce(engine, x),
            collectives.allgather(engine, rows),
            collectives.broadcast(engine, x, size - 1),
        )

    for run in (all_three, tf.function(all_three)):
        for dtype, shape in [(tf.float32, ()), (tf.int64, (2, 3)), (tf.float16, (5,)), (tf.float64, (0,))]:
            x = tf.cast(tf.fill(shape, rank + 1), dtype)
            summed, gathered, copied = run(x, tf.cast(tf.fill([rank, 2], rank), dtype))
            assert (summed.dtype, summed.shape, copied.shape) == (dtype, shape, shape)
            assert np.all(summed == size * (size + 1) // 2) and np.all(copied == size)
            assert gathered.numpy().tolist() == [[r, r] for r in range(size) for _ in range(r)]
    assert collectives.allgather(engine, rank).numpy().tolist() == list(range(size))
    assert collectives.broadcast(engine, rank == 0, 0)

    @tf.function
    def lopsided():
        """On rank 0 the input is a constant and the result is unused, yet the op must run each time."""
        copied = collectives.broadcast(engine, 7.0 if rank == 0 else tf.random.uniform([]), 0)
        return copied if rank else tf.constant(7.0)

    assert [lopsided() for _ in range(3)] == [7] * 3
    counter = tf.Variable(0.0)
    constant_on_chief = tf.function(lambda: collectives.allreduce(engine, counter + 0 if rank else 0.0))
    for count in (1, 2):
        counter.assign(count)
        assert constant_on_chief() == count * (size - 1)


def check_overlap(world, engine):
    """Each layer's bucket must be on its way before backprop passes the layer below the next."""
    layers, width = 6, 512
    weights = [tf.Variable(tf.eye(width)) for _ in range(layers)]
    exchange = GradientExchange(engine, [(width, width)] * layers, "q1")
    exchange.meter.trace, seen = [], {}

    def note(layer, upstream):
        # Backprop stops here, so a bucket that has not left yet never will: no race decides the test.
        wanted = set(range(layers - 2 - layer))
        deadline = time.monotonic() + 10
        while wanted - (
            arrived := {bucket for name, bucket, *_ in list(exchange.meter.trace) if name == stage}
        ):
            if time.monotonic() > deadline:
                break
            time.sleep(0.002)
        seen[layer] = wanted <= arrived
        return upstream

    def probe(x, layer):
        def backward(upstream):
            passed = tf.numpy_function(lambda g: note(layer, g), [upstream], tf.float32, stateful=False)
            # As in synchronized batch norm: a collective in backprop, while buckets are in flight.
            return collectives.allreduce(engine, tf.reshape(passed, x.shape))

        return tf.custom_gradient(lambda x: (tf.identity(x), backward))(x)

    # Horovod's later phases are ops, which cannot run while the probe holds the only thread.
    stage = "decode" if engine.name == "mpi" else "encode"

    @tf.function
    def step(x):
        with tf.GradientTape() as tape:
            for layer, weight in enumerate(weights):
                x = probe(tf.nn.relu(x @ weight), layer)
            loss = tf.reduce_sum(x)
        return exchange.sum(tape.gradient(loss, weights[::-1]))

    assert step(tf.ones([4, width]))[2]
    assert seen == dict.fromkeys(range(layers), True), seen
    assert {name for name, *_ in exchange.meter.trace} >= {"encode", "transfer", "decode"}
    assert all(start <= end for *_, start, end in exchange.meter.trace) and exchange.meter.wait_seconds > 0


def check_several_sums_in_one_graph(world, engine):
    first, second = (GradientExchange(engine, [(1024,)], wire) for wire in ("none", "bf16"))

    @tf.function
    def chain():
        ones = tf.ones([1024])
        total = ones * 0
        for _ in tf.range(2):
            total += first.sum([ones])[0][0]
        return total, first.sum([ones * 3])[0][0], second.sum([ones])[0][0], first.sum([ones * 5])[0][0]

    for _ in range(2):
        assert [set(x.numpy()) for x in chain()] == [{world.size * k} for k in (2, 3, 1, 5)]
    # With more ranks than blocks, some stripes are empty.
    lone = GradientExchange(engine, [(1024,)], "q2")
    for exact in (False, tf.constant(False)):
        assert set(tf.function(lone.sum)([tf.ones([1024])], None, exact)[0][0].numpy()) == {world.size}
    assert GradientExchange(engine, [], "q1").sum([])[2]
    assert GradientExchange(engine, [], "q1", controls=1).sum([], [1.0])[1] == world.size


def check_no_copies(world, engine):
    exchange = GradientExchange(engine, [(1 << 20,)], "none")
    host, sources = exchange._reducer._host, []
    start, graph = host.start, tf.function(exchange.sum)
    host.start = lambda bucket, source, exact: sources.append(source.ctypes.data) or start(bucket, source)
    gradient, buffer = tf.ones([1 << 20]), host._sums
    for _ in range(3):
        assert np.shares_memory(memoryview(graph([gradient])[0][0]), buffer)
    assert sources[0] == np.asarray(memoryview(gradient)).ctypes.data


def check_choice_of_engine(world, devices):
    assert open_engine(world, "auto", dataclasses.replace(devices, own_gpu=False)).name == "mpi"
    with (
        mock.patch.object(engines, "_has_nccl", lambda: world.is_chief),
        mock.patch.object(engines, "log") as log,
    ):
        assert open_engine(world, "auto", dataclasses.replace(devices, own_gpu=True)).name == "mpi"
    assert ("--nccl" in str(log.warning.call_args)) == world.is_chief


def main(world):
    global tf, GradientExchange, collectives
    devices = cluster.load_tensorflow(world)
    import tensorflow as tf

    from hvdtrain.exchange import collectives
    from hvdtrain.exchange.gradients import GradientExchange

    if sys.argv[1] == "mpi" and world.size > 1:
        check_choice_of_engine(world, devices)
    engine = open_engine(world, sys.argv[1], devices)
    for wire in sys.argv[2:] or WIRES:
        check_wire(world, engine, wire)
    check_collectives(world, engine)
    check_several_sums_in_one_graph(world, engine)
    if world.size > 1:
        assert tf.config.threading.get_inter_op_parallelism_threads() == 1
        check_overlap(world, engine)
        if engine.name == "mpi":
            check_no_copies(world, engine)
    print("checked", engine.name)
    return 0


if __name__ == "__main__":
    sys.exit(cluster.run(main))
