"""A script's own tf.function is shared, and gives the numbers of plain `python`."""

import json
import re
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf

from hvdtrain import job as jobs
from hvdtrain.errors import InputError
from hvdtrain.exchange.formats import FP16
from hvdtrain.job.tally import Tally
from hvdtrain.keras_client.state import summaries_by_folder
from hvdtrain.loop_client import share_own_loops
from hvdtrain.loop_client.pieces import Pieces, inner_graphs
from hvdtrain.parallel.tensorflow import auto_wire
from hvdtrain.runner.libraries import stand_in_for_strategies
from hvdtrain.sharing import divisions
from tests.launch import HVDTRAIN, run_ranks
from tests.library.test_distribute import flat
from tests.ranks import extra, on, slow
from tests.scripts.own_loops import LOOPS, X, Y, batches, network, trainer
from tests.scripts.serving import as_a_script, ranks, warnings

THREE = ranks(3)


def test_a_function_is_cut_only_where_it_reads_data():
    """What stores the loss waits for the end of the step, and the noise is drawn within the step."""

    @tf.function
    def two_steps(iterator):
        losses = tf.TensorArray(tf.float32, 2)
        for index in tf.range(2):
            noise = tf.random.normal([6, 6]) @ tf.ones([6, 6])
            rows = next(iterator)[0] @ noise
            losses = losses.write(index, tf.reduce_sum(rows))
            tf.print(rows @ noise)
        return losses.stack()

    graph = two_steps.get_concrete_function(iter(batches())).graph
    ((loop,),) = [each.ops for each in Pieces(graph, 1).pieces if each.is_driven]
    pieces = Pieces(inner_graphs(loop)[1], len(loop.outputs)).pieces
    kinds = [(each.is_local, [op.type for op in each.ops]) for each in pieces]
    assert [kinds[0], kinds[2]] == [(True, ["IteratorGetNext"]), (True, ["TensorListSetItem"])]
    assert len(kinds) == 3 and not kinds[1][0] and kinds[1][1].count("MatMul") == 3


@contextmanager
def sharing_own_loops(*, however_small=True):
    """Yield a list of how each call was shared."""
    calls = []
    with ExitStack() as undo:
        if however_small:
            undo.enter_context(mock.patch.multiple(divisions, _LEAST_WORK=1, _WORK_PER_VALUE=0))
        undo.enter_context(
            mock.patch.object(Tally, "count", lambda _, began, step, **rest: calls.append(step))
        )
        stand_in_for_strategies(undo)
        share_own_loops(undo, jobs.current())
        yield calls


def seeded(script):
    keras.utils.set_random_seed(0)
    return flat(script())


def run(script, *, however_small=True, **flags):
    """On rank 0, return the script's numbers, how each call was shared, and the warnings."""

    def hooked():
        with sharing_own_loops(however_small=however_small) as calls, warnings() as said:
            return seeded(script), calls, said

    return as_a_script(hooked, **flags) or (None, None, None)


def compare(world, script, tolerance=1e-4, **options):
    expected = world.on_chief(lambda: seeded(script))
    results, calls, said = run(script, **options)
    if world.is_chief:
        np.testing.assert_allclose(results, expected, rtol=tolerance, atol=tolerance)
    return world.broadcast((calls, said))


@on(extra(THREE), slow(ranks(2, "nccl")))
@pytest.mark.parametrize("kind", LOOPS)
def test_each_kind_of_loop(world, kind):
    script, names = LOOPS[kind]
    calls, said = compare(world, script)
    for name in names:
        shares = [each.work for each in calls if each.name.startswith(f"{name} (own_loops.py:")]
        assert shares and np.median(shares) > 0.8, (name, calls, said)
    assert not [each for each in said if "alone" in each or "only" in each] or "one row" in kind, said


def wide_loop(optimizer, package=keras, clips=False, rows=(20, 20, 2, 20, 20)):
    """Its gradients are large enough to be encoded. The batch of two rows runs on rank 0."""
    package.utils.set_random_seed(0)
    model = package.Sequential([package.Input((6,)), *map(package.layers.Dense, (96, 96, 2))])

    @tf.function
    def step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(x) - y))
        gradients = tape.gradient(loss, model.trainable_variables)
        gradients = tf.clip_by_global_norm(gradients, 1.0)[0] if clips else gradients
        optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))
        return loss

    losses = []
    for count in rows:
        before = model.get_weights()[0]
        losses.append(step(X[:count], Y[:count]))
        assert (model.get_weights()[0] != before).any()
    return losses


def keras_2_loop():
    import tf_keras

    return wide_loop(tf_keras.optimizers.Adam(2e-3), tf_keras)


WIRES = {
    "8 bits": ("q8", "q8", lambda: wide_loop(keras.optimizers.SGD(0.02))),
    "Adam before the codes": ("q1", "q1", lambda: wide_loop(keras.optimizers.Adam(2e-3))),
    "Keras 2 before the codes": ("q2", "q2", keras_2_loop),
    "clipped gradients": ("q2", "q4", lambda: wide_loop(keras.optimizers.SGD(0.02), clips=True)),
}


@on(extra(THREE))
@pytest.mark.parametrize("kind", [slow(each) if "Keras 2" in each else each for each in WIRES])
def test_the_gradients_take_the_wire_format(world, kind):
    wanted, used, script = WIRES[kind]
    expected = world.on_chief(lambda: seeded(script))
    losses, calls, said = run(script, compression=wanted)
    if world.is_chief:
        assert [(each.work > 0.9, each.wire.name) for each in calls if each.work] == [(True, used)] * 4
        assert losses[0] - losses[-1] > 0.75 * (expected[0] - expected[-1]) > 0
        assert np.abs(losses - expected).max() > 1e-6, "the gradients were not rounded"
        assert len(said) == (wanted != used) and all("travel as 4-bit codes" in each for each in said)


@on(extra(THREE))
def test_auto_chooses_a_format_and_its_trial_leaves_no_trace(world):
    def script():
        step = tf.function(trainer(model := network(keras.layers.Dropout(0.5)), noise=0.5))
        return [step(X, Y) for _ in range(17)], model.get_weights()

    with mock.patch.object(auto_wire, "choose_format", return_value=FP16) as choose:
        calls, said = compare(world, script, 2e-3, compression="auto")
    assert choose.call_count == 1 and {each.wire.name for each in calls} == {"fp16"} and not said


@on(extra(THREE))
def test_what_is_not_worth_sharing_stays_on_rank_0(world):
    def script():
        wide = network(keras.layers.Dense(1024), keras.layers.Dense(2048))
        predict = tf.function(lambda x: wide(x), input_signature=[tf.TensorSpec([None, 6])])
        flip = tf.function(lambda x: x[:, ::-1] * 2)
        small, epoch = tf.function(trainer(network())), trainer(network())
        in_a_loop = tf.function(lambda data: data.reduce(0.0, lambda total, batch: total + epoch(*batch)))
        results = [small(X, Y), small(X, Y), in_a_loop(batches()), flip(tf.ones([4096, 2048]))[0, 0]]
        return results, predict(X[:1]), predict(X[:1]), predict(X)

    calls, said = compare(world, script, however_small=False, compression="fp16")
    assert [(each.name.split()[0], each.work > 0) for each in calls] == [
        *[("step", False)] * 2,
        ("<lambda>", True),
    ]
    line = r"rank 0 runs \S+ \(test_own_loops.py:\d+\) alone, because it has too little.*--compression"
    assert len(said) == 2 and all(re.match(line, each) for each in said), said


@on(extra(THREE))
def test_a_graph_that_cannot_be_shared_runs_on_rank_0_and_says_why(world):
    def with_cycles(x):
        tf.compat.v1.disable_control_flow_v2()
        try:
            return tf.while_loop(lambda i, x: i < 2, lambda i, x: (i + 1, x @ X[:6]), (0, x))[1]
        finally:
            tf.compat.v1.enable_control_flow_v2()

    def script():
        definition = tf.Graph()
        with definition.as_default():
            name = with_cycles(tf.compat.v1.placeholder(tf.float32, X.shape, "x")).name
        imported = tf.compat.v1.wrap_function(
            lambda: tf.import_graph_def(definition.as_graph_def(), name=""), []
        )
        old, train, lock = imported.prune("x:0", name), trainer(network()), tf.CriticalSection()
        calling, locking = (
            tf.function(lambda x: old(x)),
            tf.function(lambda: lock.execute(partial(train, X, Y))),
        )
        return calling(X), locking()

    _, (cycles, mutex) = compare(world, script)
    assert "cannot follow its graph" in cycles and "only rank 0 can run its op MutexLock" in mutex


@on(extra(THREE))
def test_an_eager_loop_and_flags_that_do_not_apply_are_named_once(world):
    def script():
        step = trainer(network())
        return [step(X, Y) for _ in range(3)], tf.function(step)(X, Y)

    _, (eager, flags) = compare(world, script, strategy="local", scale_up=True)
    assert re.match(r"own_loops.py:\d+ computes gradients eagerly.*@tf.function", eager)
    assert "only fit follows --strategy local and --scale-up" in flags


@on(extra(THREE))
def test_each_ranks_own_statistics_save_round_trips_and_end_as_rank_0s(world):
    def script():
        model = network(keras.layers.BatchNormalization(momentum=0.5))
        step = tf.function(trainer(model))
        step(X, Y)
        return np.abs(tf.function(model)(X) - model(X)).max()

    trips = []
    for syncs in (True, False):
        results, _, _ = run(script, sync_batch_norm=syncs, output_dir=f"{syncs}")
        if world.is_chief:
            assert results[0] < 1e-5
            trips += [each["round_trips"] for each in config_in(f"{syncs}")["shared"]]
    assert world.broadcast(trips) == [3, 1]


def config_in(folder):
    return json.loads(Path(folder, "config.json").read_text())


@on(extra(THREE))
def test_the_run_folder_gets_an_entry_for_each_training_step(world):
    def script():
        step = tf.function(trainer(model := network()))
        return [step(*each) for each in batches(8)], tf.function(model)(X)

    def refused():
        with pytest.raises(InputError, match="not this script's"):
            script()
        return 0

    world.on_chief(lambda: (Path("run").mkdir(), Path("run/config.json").write_text('{"mine": 1}')))
    run(refused, output_dir="run")
    assert world.on_chief(lambda: config_in("run")) == {"mine": 1}
    summaries_by_folder().clear()
    _, said = compare(world, script, output_dir="run", restart=True, checkpoint_every=5)
    assert len(said) == 1 and "only fit saves checkpoints" in said[0] and "--checkpoint-every" in said[0]
    if world.is_chief:
        assert config_in("run.old-1") == {"mine": 1} and config_in("run")["world_size"] == 3
        assert config_in("run")["shared"] == [{"work": 1.0, "round_trips": 1, "unshared_ops": []}]


SCRIPT = """
import json, keras, numpy as np, tensorflow as tf

keras.utils.set_random_seed(0)
strategy = tf.distribute.MultiWorkerMirroredStrategy()
with strategy.scope():
    model = keras.Sequential([keras.Input((256,)), keras.layers.Dense(3000, "relu"), keras.layers.Dense(4)])
    optimizer = keras.optimizers.SGD(0.01)

def step(x, y):
    with tf.GradientTape() as tape:
        logits = model(x + tf.random.normal(tf.shape(x)))
        loss = tf.nn.compute_average_loss(tf.nn.sparse_softmax_cross_entropy_with_logits(y, logits))
    optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
    return loss

@tf.function
def train(data):
    total = 0.0
    for batch in data:
        total += strategy.reduce("SUM", strategy.run(step, batch), None)
    return total

@tf.function
def score(x, y):
    return tf.nn.sparse_softmax_cross_entropy_with_logits(y, model(x + tf.random.normal(x.shape)))

x, y = np.random.rand(64, 256).astype("float32"), np.arange(64) % 4
data = tf.data.Dataset.from_tensors((x, y)).repeat(3)
results = [train(strategy.experimental_distribute_dataset(data)) for _ in range(2)] + [score(x, y)[-1]]
try:
    score(x, np.append(y[1:], 9))
except tf.errors.InvalidArgumentError as error:
    results.append("label value of 9" in error.message)
results.append(train(strategy.experimental_distribute_dataset(data)))
results.append(strategy.cluster_resolver.task_type is None)
print("RESULT", json.dumps(list(map(float, results))))
"""


@pytest.mark.extra
def test_a_script_for_a_real_strategy_and_an_error_in_a_workers_row(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    plain = subprocess.run(
        [sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True, timeout=120
    )
    ours = run_ranks(2, HVDTRAIN, "run", "--output-dir", "run", "script.py", cwd=tmp_path)
    assert plain.returncode == 0, plain.stderr
    assert "RESULT" in ours.stdout, ours.stderr
    results = [json.loads(re.findall(r"RESULT (.*)", each.stdout)[0]) for each in (plain, ours)]
    assert results[0][3] == results[0][5] == 1
    np.testing.assert_allclose(results[1], results[0], rtol=1e-4)
    assert config_in(tmp_path / "run")["shared"][0]["work"] > 0.99
    assert re.search(
        r"rank 0 runs train \(script.py:\d+\) alone, because the other ranks cannot", ours.stderr
    )
