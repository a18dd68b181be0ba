"""Names, arguments and saved models, in a world of one."""

import ast
import importlib.util
import inspect
import re
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import hvdtrain.keras as hvd
import hvdtrain.tensorflow as hvd_tf
from hvdtrain import job as jobs
from hvdtrain.cluster import World
from tests.launch import ROOT

HOROVOD = importlib.util.find_spec("horovod")
needs_horovod = pytest.mark.skipif(not HOROVOD, reason="needs Horovod")
TWINS = [
    ("tensorflow/__init__.py", hvd_tf),
    ("tensorflow/keras/__init__.py", hvd),
    ("tensorflow/keras/callbacks.py", hvd.callbacks),
]


@pytest.fixture
def alone(monkeypatch):
    """`hvd.init()` without its hold on the process's exit."""
    monkeypatch.setattr(jobs.state, "_job", jobs.Job(World(), "mpi"))


def definitions(file):
    """The public names in one of Horovod's files, each with its node. They are read, and never run."""
    found, pending = {}, [ast.parse((Path(HOROVOD.origin).parent / file).read_text())]
    while pending:
        for node in ast.iter_child_nodes(pending.pop()):
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                found[node.name] = node
            elif isinstance(node, ast.ImportFrom) and node.module.startswith("horovod"):
                found.update(dict.fromkeys(alias.asname or alias.name for alias in node.names))
            elif isinstance(node, ast.If | ast.Try):
                pending.append(node)
    return {name: node for name, node in found.items() if not name.startswith("_")}


@needs_horovod
@pytest.mark.parametrize(("file", "module"), TWINS)
def test_every_horovod_name_is_present_or_refused_and_is_documented(file, module):
    documented = set(re.findall(r"`(?:callbacks\.)?(\w+)`", (ROOT / "docs" / "horovod.md").read_text()))
    for name in definitions(file):
        if name not in module.__all__:
            assert name in documented
            assert not hasattr(module, name)
            with pytest.raises(NotImplementedError, match=f"does not support Horovod's {name}"):
                getattr(module, name)


@needs_horovod
@pytest.mark.parametrize(
    ("file", "module"), [*TWINS, ("tensorflow/functions.py", hvd_tf), ("tensorflow/mpi_ops.py", hvd_tf)]
)
def test_arguments_have_horovods_names_and_order(file, module):
    compared = 0
    for name, node in definitions(file).items():
        if node is None or name not in module.__all__ or name == "init":
            continue
        if isinstance(node, ast.ClassDef):
            node = next(each for each in node.body if getattr(each, "name", "") == "__init__")
        theirs = [argument.arg for argument in node.args.args if argument.arg != "self"]
        assert list(inspect.signature(getattr(module, name)).parameters) == theirs, name
        compared += 1
    assert compared >= 2


def test_every_public_name_is_in_the_reference():
    reference = (ROOT / "docs" / "api.md").read_text()
    assert [name for _, module in TWINS for name in module.__all__ if name not in reference] == []


def test_horovods_module_paths_and_compressors():
    for path in ("keras", "keras.callbacks", "mpi_ops", "compression", "functions", "sync_batch_norm"):
        importlib.import_module(f"hvdtrain.tensorflow.{path}")
    assert importlib.import_module("hvdtrain.keras.callbacks").CheckpointCallback
    assert hvd_tf.keras.DistributedOptimizer is hvd.DistributedOptimizer
    assert hvd_tf.mpi_ops.Sum is hvd.mpi_ops.Sum is hvd.Sum
    half, context = hvd_tf.compression.FP16Compressor.compress(tf.constant([1.5], tf.float64))
    assert half.dtype == tf.float16 and hvd.Compression.fp16.decompress(half, context).dtype == tf.float64
    for compressor, tensor in [(hvd.Compression.none, tf.ones(1)), (hvd.Compression.fp16, tf.constant(1))]:
        assert compressor.compress(tensor)[0] is tensor


def test_hints_are_accepted_and_queries_answered(alone):
    hints = {"groups": 2, "num_groups": 2, "device_dense": "/cpu:0", "device_sparse": "/cpu:0"}
    weight = keras.Variable([1.0])
    with hvd.DistributedGradientTape(tf.GradientTape(), **hints) as tape:
        loss = 2 * weight
    optimizer = hvd_tf.DistributedOptimizer(keras.optimizers.SGD(1.0), use_locking=True, **hints)
    optimizer.apply(tape.gradient(loss, [weight], use_generic_names=True), [weight])
    assert weight.numpy() == -1 and hvd.join() == 0
    assert hvd.mpi_built() and hvd.mpi_enabled() and hvd.mpi_threads_supported()
    assert not (hvd.gloo_built() or hvd.gloo_enabled() or hvd.ddl_built() or hvd.ccl_built())


def test_ranks_across_unequal_hosts(alone):
    world, answers = jobs.current().world, []
    world.hosts = ("a", "b", "a", "c", "c", "c")
    for world.rank, world.local_rank in enumerate((0, 0, 1, 0, 1, 2)):
        answers.append((hvd.cross_rank(), hvd.cross_size()))
    assert answers == [(0, 3), (1, 3), (0, 2), (2, 3), (1, 2), (0, 1)] and not hvd.is_homogeneous()


def test_the_best_model_is_kept(tmp_path):
    model, best = (
        keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)]),
        hvd.callbacks.BestModelCheckpoint(),
    )
    with pytest.raises(ValueError, match="set its filepath"):
        best.set_model(model)
    best.filepath = tmp_path / "{epoch}.keras"
    best.set_model(model)
    for epoch, loss in enumerate([2.0, 3.0, 1.0]):
        best.on_epoch_end(epoch, {"val_loss": loss})
    assert sorted(path.name for path in tmp_path.iterdir()) == ["1.keras", "3.keras"]


def test_a_typo_is_a_plain_attribute_error():
    with pytest.raises(AttributeError, match="has no attribute 'rnak'"):
        _ = hvd.rnak


def sgd():
    return keras.optimizers.SGD()


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda: hvd.init(process_sets="dynamic"), "process_sets"),
        (lambda: hvd.DistributedOptimizer(sgd(), op="adasum"), "op"),
        (lambda: hvd.DistributedOptimizer(sgd(), op=hvd.Max), "use hvd.Average or hvd.Sum"),
        (lambda: hvd.DistributedOptimizer(sgd(), compression=object()), "compression"),
        (lambda: hvd.DistributedOptimizer(tf.compat.v1.train.AdamOptimizer()), "Keras's optimizers"),
        (lambda: hvd_tf.allreduce(1.0, process_set=object()), "process_set"),
        (lambda: hvd.allreduce(1.0, compression=hvd.Compression.quantized(1)), "codes in allreduce"),
        (lambda: hvd.SyncBatchNormalization(fused=True), "fused"),
        (lambda: hvd.load_model("model.keras", legacy_opts=True), "legacy_opts"),
    ],
)
def test_unsupported_arguments_are_refused_by_name(call, named):
    with pytest.raises(NotImplementedError, match=named):
        call()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (hvd.rank, r"use hvd.init\(\)"),
        (lambda: hvd.Compression.quantized(3), "1, 2, 4, 8, 16 or 32"),
        (lambda: hvd.allreduce(1.0, average=True, op=hvd.Sum), "only one"),
        (lambda: hvd.DistributedOptimizer(sgd(), backward_passes_per_step=0), "1 or more"),
        (lambda: hvd.DistributedOptimizer(sgd(), op=hvd.Sum, gradient_predivide_factor=2), "needs op"),
        (lambda: hvd.callbacks.CheckpointCallback("run", keep=0), "1 or more"),
    ],
)
def test_bad_values(call, message):
    with pytest.raises(ValueError, match=message):
        call()


LOAD = """
import sys, keras, numpy as np
model = keras.saving.load_model(sys.argv[1])
assert type(model.optimizer) is keras.optimizers.Adam and int(model.optimizer.iterations) == 2
model.fit(np.ones((4, 3)), np.ones((4, 1)), verbose=0)
assert "hvdtrain" not in sys.modules
"""


@pytest.mark.slow
def test_one_rank_may_use_xla_and_its_model_trains_on_in_plain_keras(alone, tmp_path):
    model = keras.Sequential([keras.Input((3,)), hvd.SyncBatchNormalization(), keras.layers.Dense(1)])
    optimizer = hvd.DistributedOptimizer(keras.optimizers.Adam(), backward_passes_per_step=2)
    model.compile(optimizer, "mse", jit_compile=True)
    callbacks = [
        hvd.callbacks.BroadcastGlobalVariablesCallback(0),
        hvd.callbacks.CheckpointCallback(tmp_path),
    ]
    model.fit(*hvd.shard((np.ones((8, 3)), np.ones((8, 1)))), 2, verbose=0, callbacks=callbacks)
    assert hvd.allreduce(3.0) == 3 and hvd.allgather_object("one") == ["one"]
    model.save(tmp_path / "model.keras")
    subprocess.run([sys.executable, "-c", LOAD, tmp_path / "model.keras"], check=True, timeout=120)
