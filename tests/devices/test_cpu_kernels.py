"""No slow kernel of TensorFlow's is reached, and the results are those that it would give."""

import os
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

from hvdtrain.parallel.tensorflow import cpu_kernels
from hvdtrain.patches import table
from hvdtrain.recipes import RECIPES
from tests.launch import ROOT, run_ranks


def gradients(model, images):
    with tf.GradientTape() as tape:
        tape.watch(images)
        outputs = tf.cast(model(images), tf.float32)
        loss = tf.reduce_sum(outputs**2)
    return [outputs, *tape.gradient(loss, [images, *model.trainable_weights])]


@pytest.fixture(autouse=True)
def _patched():
    table.install(table.FOR_ANY_STEP)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("mixed_bfloat16", 0.05)])
def test_outputs_and_gradients_stay(monkeypatch, dtype, tolerance):
    keras.utils.set_random_seed(0)
    layers = [
        keras.layers.Conv2D(4, 3, 2, "same", dtype=dtype),
        keras.layers.SeparableConv2D(4, (1, 2)),
        keras.layers.Conv2DTranspose(3, 2, 2),
        keras.layers.Dense(2, dtype=dtype),
    ]
    model, images = keras.Sequential([keras.Input([6, 7, 3]), *layers]), tf.random.normal([1, 6, 7, 3])
    results = []
    for on_cpu in (False, True):
        monkeypatch.setattr(cpu_kernels, "_on_cpu", on_cpu)
        signature = [tf.TensorSpec([None, 6, 7, 3])]
        results.append(tf.function(lambda x: gradients(model, x), signature, autograph=False)(images))
    for theirs, ours in zip(*results, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=tolerance * np.abs(theirs).max())


@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16])
def test_halves_are_computed_in_float32_only_where_hvdtrain_runs_the_model(monkeypatch, dtype):
    monkeypatch.setattr(cpu_kernels, "_on_cpu", True)
    monkeypatch.setattr(cpu_kernels, "_is_emulated", lambda dtype: True)

    def heavy_ops():
        def work(x):
            return tf.nn.conv2d(x, x, 1, "SAME"), x[0, 0] @ x[0, 0], x @ x

        graph = tf.function(work, autograph=False).get_concrete_function(tf.TensorSpec([2] * 4, dtype)).graph
        assert {each.dtype for each in graph.outputs} == {dtype}
        return [op.get_attr("T") for op in graph.get_operations() if "Conv" in op.type or "MatMul" in op.type]

    assert heavy_ops() == [dtype] * 3
    with cpu_kernels.avoiding_slow_kernels():
        assert heavy_ops() == [tf.float32] * 3


SCRIPT = """
import hvdtrain.keras as hvd
import keras, numpy as np, tensorflow as tf
hvd.init()
model = keras.Sequential([keras.Input([8, 8, 16]), keras.layers.Conv2D(16, 3)])
model.compile("sgd", "mse")
x, y = np.ones([3, 8, 8, 16], "f"), np.ones([3, 6, 6, 16], "f")
model.fit(x, y, batch_size=2, validation_data=(x, y), verbose=0)
model.predict(x, batch_size=2, verbose=0)
model(x[:1])
"""


def convolutions(*argv, cwd=ROOT):
    """oneDNN's own account of the kernels that a command ran."""
    env = {"ONEDNN_VERBOSE": 1, "CUDA_VISIBLE_DEVICES": -1}
    result = run_ranks(1, *argv, env=env, cwd=cwd, launcher=None, timeout=400)
    assert result.returncode == 0, result.stderr
    ran = [
        line.partition(",convolution,")[2] for line in result.stdout.splitlines() if ",convolution," in line
    ]
    assert ran
    return [line for line in ran if line.startswith("ref")]


@pytest.mark.extra
def test_a_scripts_batch_of_one_gets_no_reference_kernel():
    assert convolutions(sys.executable, "-c", SCRIPT) == []


COMMANDS = """
import sys
from hvdtrain.cli.main import main
def run(*argv):
    assert main(list(argv)) == 0
run(sys.argv[1], "--data-dir", ".", "--batch-size", "1", "--epochs", "1", "--output-dir", "run")
run("predict", "run", "val/a/0.png")
run("export", "run")
import tensorflow as tf
tf.saved_model.load("run/saved_model").signatures["serving_default"](tf.io.read_file("val/a/0.png")[None])
"""


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipes_batch_of_one_gets_none_at_its_real_size(tmp_path, recipe):
    for seed, name in enumerate(("train/a/0.png", "train/b/0.png", "val/a/0.png")):
        (tmp_path / name).parent.mkdir(parents=True)
        keras.utils.save_img(tmp_path / name, np.random.default_rng(seed).random([40, 40, 3]))
    assert convolutions(sys.executable, "-c", COMMANDS, recipe, cwd=tmp_path) == []


STRIDED = """
import hvdtrain, numpy as np, keras, tensorflow as tf
from hvdtrain.parallel.tensorflow import cpu_kernels
cpu_kernels.use_on_this_rank(on_cpu=True)
for channels in (1, 2, 3, 4, 5, 8, 12):
    for strides in ((2, 2), (1, 2)):
        images = np.random.default_rng(0).normal(size=(5, 8, 8, channels)).astype("float32")
        kernel = tf.Variable(tf.ones((1, 1, channels, 8)))
        def gradient(images):
            with tf.GradientTape() as tape:
                outputs = keras.ops.conv(images, kernel, strides, "same")
            return tape.gradient(outputs, kernel)[0, 0, :, 0]
        traced = tf.function(gradient, [tf.TensorSpec((None, 8, 8, channels))], autograph=False)
        expected = images[:, :: strides[0], :: strides[1]].sum((0, 1, 2))
        np.testing.assert_allclose([gradient(images), traced(images)], [expected] * 2, atol=1e-3)
"""


@pytest.mark.extra
def test_a_strided_1x1_convolution_has_the_right_gradient_without_avx_512():
    env = {**os.environ, "ONEDNN_MAX_CPU_ISA": "AVX2"}
    done = subprocess.run(
        [sys.executable, "-c", STRIDED], env=env, capture_output=True, text=True, timeout=200
    )
    assert done.returncode == 0, done.stderr
