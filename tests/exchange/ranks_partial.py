"""Run on real ranks: the partial strategy, with an update rule that only notes what it is given."""

import random
import sys
import time

import numpy as np

from hvdtrain import cluster

SHAPES = [(3, 5), (0,), (7001,), (), (40, 300)]
SIZE = sum(int(np.prod(shape)) for shape in SHAPES)


class Driver:
    """Steps a strategy with flat gradients. `rule.total` is the flat sum of everything applied so far."""

    def __init__(self, engine, wire="none", *, partitions, staleness=0, average_every=10**6, stand_in=False):
        import tensorflow as tf

        from hvdtrain.exchange.strategies import StepInput
        from hvdtrain.exchange.strategies.partial import Partial

        self.weights = [tf.Variable(tf.zeros(shape)) for shape in SHAPES]
        options = {"partitions": partitions, "staleness": staleness, "average_every": average_every}
        self.strategy = Partial(engine.network, self, wire, 1, stand_in=stand_in, **options)

        @tf.function(autograph=False)
        def step(flat, control):
            cuts = tf.split(flat, [int(np.prod(shape)) for shape in SHAPES])
            gradients = [tf.reshape(cut, shape) for cut, shape in zip(cuts, SHAPES, strict=True)]
            one = tf.constant(1.0)
            return self.strategy.update(StepInput(gradients, control, one, one, tf.constant(False)))

        self._step = step

    def variables(self):
        return {}

    def local(self, wire, ranks):
        return None

    def before_exchange(self, ranks):
        return None

    def apply(self, gradients, rate):
        for weight, gradient in zip(self.weights, gradients, strict=True):
            weight.assign_add(gradient)

    def step(self, gradient, control=0.0):
        return self._step(np.full(SIZE, gradient, np.float32), np.float32([control]))

    @property
    def total(self):
        return np.concatenate([weight.numpy().ravel() for weight in self.weights])


def each_value_arrives_once_and_on_time(engine, world, partitions, staleness):
    """Rank r's gradient at step t is the bit r * STEPS + t, so a sum shows just what has been applied."""
    steps = 24 // world.size
    driver = Driver(engine, partitions=partitions, staleness=staleness)
    part = np.repeat(range(partitions), np.diff([SIZE * p // partitions for p in range(partitions + 1)]))
    for now in range(steps + partitions + staleness):
        output = driver.step(2.0 ** (world.rank * steps + now) * (now < steps), control=now + 1)
        assert output.controls[0] == world.size * max(now + 1 - staleness, 0)
        expected = np.zeros(SIZE)
        for rank in range(world.size):
            for made in range(steps):
                late = 0 if rank == world.rank else (part - made) % partitions + staleness
                assert np.max(late) <= partitions - 1 + staleness
                expected += 2.0 ** (rank * steps + made) * (made + late <= now)
        np.testing.assert_array_equal(driver.total, expected)
    np.testing.assert_array_equal(driver.total, 2.0 ** (steps * world.size) - 1)


def stand_ins_keep_the_mean_on_time_and_are_taken_back(engine, world, partitions, staleness):
    driver = Driver(engine, partitions=partitions, staleness=staleness, stand_in=True)
    given = np.random.default_rng(0).integers(-99, 99, size=(6, world.size, SIZE))
    for now, gradients in enumerate(given, 1):
        driver.step(gradients[world.rank])
        np.testing.assert_array_equal(np.mean(world.allgather(driver.total), 0), given[:now].sum((0, 1)))
    for _ in range(partitions - 1 + staleness):
        driver.step(0)
    np.testing.assert_array_equal(driver.total, given.sum((0, 1)))


def bytes_fall_by_the_partitions(engine, world):
    def per_step(partitions):
        driver, sent = Driver(engine, partitions=partitions), [0]
        for _ in range(partitions):
            driver.step(1)
            sent.append(driver.strategy.meter.bytes_sent)
        return np.diff(sent)

    whole = per_step(1)[0]
    for partitions in (2, 7):
        np.testing.assert_allclose(per_step(partitions), whole / partitions, rtol=0.01)


def codes_lose_nothing(engine, world, wire):
    driver = Driver(engine, wire, partitions=2, staleness=2)
    given = np.random.default_rng(0).normal(size=(world.size, 6, SIZE)).astype(np.float32)
    for gradient in [*given[world.rank], *[0] * 4]:
        driver.step(gradient)
    parcels, held = driver.strategy._parcels, np.zeros(SIZE)
    starts = np.cumsum([0, *(np.prod(shape, dtype=int) for shape in SHAPES)])
    driver.strategy.state()
    for parcel in parcels:
        for tensor, span, at in parcel.ranges if wire.startswith("q") else ():
            held[starts[tensor] :][span] += parcel.host.residual[at]
    for parcel in driver.strategy._unapplied().values():
        for tensor, span, at in parcel.ranges:
            held[starts[tensor] :][span] += parcel.sums[at] / world.size
    total = driver.total + sum(world.allgather(held))
    np.testing.assert_allclose(total, given.sum((0, 1)), atol=1e-4 if wire.startswith("q") else 0.1)


def a_lead_stays_within_the_staleness(engine, world):
    driver, draws, times = Driver(engine, partitions=2, staleness=4), random.Random(0), []
    driver.step(0)
    world.barrier()
    for _ in range(40):
        time.sleep(0.2 * (draws.random() < 0.25 and world.rank == 1))
        began = time.monotonic()  # one clock, as the ranks share a machine
        driver.step(1)
        times.append((began, time.monotonic()))
    times = np.array(world.allgather(times))
    begun_by_rank_1 = np.searchsorted(times[1, :, 0], times[0, :, 1])
    assert max(np.arange(1, 41) - begun_by_rank_1) == 4


def averaging_joins_the_replicas(engine, world):
    driver = Driver(engine, partitions=4, staleness=1, average_every=3)
    for now in range(1, 8):
        driver.step(world.rank + 1)
        assert (len({each.tobytes() for each in world.allgather(driver.total)}) == 1) == (now % 3 == 0)


def a_bad_gradient_is_skipped(engine, world, staleness):
    driver, bad = Driver(engine, partitions=3, staleness=staleness), np.ones(SIZE)
    bad[-1] = np.inf if world.rank == 1 else 1  # outside the part that leaves in that step
    outputs = [driver.step(gradient) for gradient in [1, bad, 1, *[0] * 5]]
    assert [now for now, each in enumerate(outputs) if not each.applied] == [1 + staleness]
    assert bool(outputs[1].kept) == (staleness > 0 and world.rank != 1)
    np.testing.assert_array_equal(driver.total, 3 * world.size - (1 if staleness else world.size))


def main(world):
    devices = cluster.load_tensorflow(world)
    from hvdtrain.exchange.engines import open_engine

    engine = open_engine(world, "mpi", devices)
    for partitions, staleness in [(1, 0), (4, 0), (3, 1), (2, 4)]:
        each_value_arrives_once_and_on_time(engine, world, partitions, staleness)
        stand_ins_keep_the_mean_on_time_and_are_taken_back(engine, world, partitions, staleness)
    bytes_fall_by_the_partitions(engine, world)
    for wire in ("fp16", "bf16", "q1", "q2", "q4", "q8", "q16"):
        codes_lose_nothing(engine, world, wire)
    a_lead_stays_within_the_staleness(engine, world)
    averaging_joins_the_replicas(engine, world)
    for staleness in (0, 2):
        a_bad_gradient_is_skipped(engine, world, staleness)
    return 0


if __name__ == "__main__":
    sys.exit(cluster.run(main))
