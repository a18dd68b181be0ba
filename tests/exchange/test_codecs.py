import functools
import itertools
import os
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

from hvdtrain.exchange.codecs.compiled import Codec
from hvdtrain.exchange.formats import BLOCK, FORMATS

CODES = ["q1", "q2", "q4", "q8", "q16"]
COMPRESSED = [name for name, wire in FORMATS.items() if wire.compressed]
SIZE = 100 * BLOCK


def with_outliers(height):
    return lambda rng: rng.normal(size=SIZE) + height * (np.arange(SIZE) % BLOCK == 7)


DISTRIBUTIONS = {
    "gaussian": lambda rng: rng.normal(size=SIZE),
    "uniform": lambda rng: rng.uniform(-1, 1, SIZE),
    "laplace": lambda rng: rng.laplace(size=SIZE),
    "student": lambda rng: rng.standard_t(2, SIZE),
    "cauchy": lambda rng: rng.standard_cauchy(SIZE),
    "lognormal": lambda rng: rng.lognormal(0, 2, SIZE),
    "offset": lambda rng: rng.normal(5, 1, SIZE),
    "sparse": lambda rng: rng.normal(size=SIZE) * (rng.random(SIZE) < 0.02),
    "tiny": lambda rng: rng.normal(size=SIZE) * 1e-25,
    "huge": lambda rng: rng.normal(size=SIZE) * 1e30,
    **{f"outlier-{height}": with_outliers(height) for height in (10, 20, 30, 100, 300, 1000)},
}


def sample(name, seed=0):
    return DISTRIBUTIONS[name](np.random.default_rng(seed)).astype(np.float32)


def round_trip(wire, values, residual=None):
    codec = Codec(FORMATS[wire])
    if residual is None and codec.wire.feedback:
        residual = np.zeros_like(values)
    records, decoded = np.empty((values.size // BLOCK, codec.wire.words), np.int32), np.empty_like(values)
    codec.encode(values, residual, records)
    return records, decoded, codec.decode(records, decoded)


def error(found, values):
    return np.square(found - values, dtype=float).sum() / np.square(values, dtype=float).sum()


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_more_bits_mean_less_error(name):
    values = sample(name)
    errors = [1.0] + [error(round_trip(wire, values)[1], values) for wire in CODES]
    assert all(fine < coarse for coarse, fine in itertools.pairwise(errors)), errors


def test_gaussian_error_is_near_the_best_uniform_codes():
    values = sample("gaussian")
    for wire, bound in zip(CODES, (0.37, 0.12, 0.017, 6e-5, 1e-9), strict=True):
        assert error(round_trip(wire, values)[1], values) < bound


@pytest.mark.parametrize("wire", CODES)
def test_two_valued_and_zero_blocks_are_exact(wire):
    for pair in ([0, 0], [2, 2], [3, -1]):
        values = np.tile(np.float32(pair), BLOCK)
        np.testing.assert_allclose(round_trip(wire, values)[1], values, rtol=1e-6)


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_a_rotated_code_has_full_length_and_a_bounded_error(name):
    values, residual = sample(name), np.zeros(SIZE, np.float32)
    sent = round_trip("rotated", values)[1].astype(np.float64)
    assert error(sent, values) < 0.6
    assert sent @ values / (values.astype(np.float64) @ values) == pytest.approx(
        1, abs=1e-3
    )  # none comes late
    for _ in range(40):
        round_trip("rotated", values, residual)
    assert error(values + residual, values) < 1.6


@pytest.mark.parametrize("wire", [*CODES, "rotated"])
@pytest.mark.parametrize("name", ["gaussian", "laplace", "student", "sparse"])
def test_feedback_loses_nothing_and_stays_bounded(wire, name):
    residual, norms = np.zeros(SIZE, np.float32), []
    pool = [sign * sample(name, seed) for seed in range(8) for sign in (1, -1)]
    for choice in np.random.default_rng(0).integers(len(pool), size=400):
        values = pool[choice]
        given = values + residual
        decoded = round_trip(wire, values, residual)[1]
        np.testing.assert_array_equal(residual, given - decoded)
        norms.append(np.median(np.linalg.norm(residual.reshape(-1, BLOCK), axis=1)))
    assert np.mean(norms[-50:]) < 1.25 * np.mean(norms[150:200])


@pytest.mark.parametrize("wire", [*CODES, "rotated"])
def test_a_dead_units_residual_never_becomes_denormal(wire):
    residual = sample("tiny")[:BLOCK] * np.float32(1e-6)
    for _ in range(400):
        round_trip(wire, np.zeros(BLOCK, np.float32), residual)
    assert np.finfo("f").tiny < np.abs(residual).max() < 1e-30


def test_float_formats_round_to_nearest():
    values = sample("gaussian")
    np.testing.assert_array_equal(
        round_trip("bf16", values)[1], values.astype(ml_dtypes.bfloat16).astype("f")
    )
    expected = (values * 4096).astype(np.float16).astype("f") / 4096
    for scale in np.float32([1, 2.0**-80, 2.0**100]):
        np.testing.assert_array_equal(round_trip("fp16", values * scale)[1], expected * scale)


@pytest.mark.parametrize("wire", COMPRESSED)
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf, 3.4e38])
def test_a_non_finite_value_is_flagged_and_spreads(wire, bad):
    values = sample("gaussian")
    values[BLOCK + 3] = bad
    _, decoded, finite = round_trip(wire, values)
    assert not finite and np.isnan(decoded[BLOCK : 2 * BLOCK]).all()


def test_the_documented_layout():
    values = np.full(BLOCK, 1, np.float32)
    values[[0, 16 * 5 + 3]] = -3
    records = round_trip("q1", values)[0][0]
    assert records[:2].view(np.float32).tolist() == [1, -3]
    assert records[2:].tolist() == [1, 0, 0, 1 << 5] + [0] * 12


@pytest.mark.parametrize("wire", COMPRESSED)
def test_tensorflow_ops_write_and_read_the_same_records(wire):
    import tensorflow as tf

    from hvdtrain.parallel.tensorflow import graph_codecs as graph

    values = np.concatenate([sample(name)[: 10 * BLOCK] for name in DISTRIBUTIONS])
    values += 0  # as adding a residual does, this turns -0 into +0
    values[:BLOCK], values[BLOCK], values[2 * BLOCK] = 0, np.nan, np.inf
    records, decoded, _ = round_trip(wire, values)
    encode, decode = (
        tf.function(functools.partial(each, FORMATS[wire]), jit_compile=True, autograph=False)
        for each in (graph.encode, graph.decode)
    )
    np.testing.assert_array_equal(decode(records.view("f")).numpy().ravel(), decoded)

    theirs = encode(values.reshape(-1, BLOCK)).numpy()
    Codec(FORMATS[wire]).decode(theirs.view(np.int32), decoded)
    np.testing.assert_array_equal(decode(theirs).numpy().ravel(), decoded)
    # The levels come from sums taken in another order, which can move a value on a boundary.
    np.testing.assert_allclose(theirs[:, :2], records.view("f")[:, :2], rtol=1e-4)
    assert np.mean(theirs.view(np.int32)[:, 2:] != records[:, 2:]) <= (0.002 if FORMATS[wire].feedback else 0)


def test_wrong_sizes_are_refused_before_the_kernel_runs():
    codec, values = Codec(FORMATS["q4"]), sample("gaussian")
    with pytest.raises(ValueError, match="do not hold"):
        codec.decode(np.empty((99, codec.wire.words), np.int32), values)
    with pytest.raises(ValueError, match="needs a residual"):
        codec.encode(values, None, np.empty((100, codec.wire.words), np.int32))


COMPILE = """
from hvdtrain.exchange.formats import FORMATS
from hvdtrain.exchange.codecs.compiled import Codec
codec = Codec(FORMATS["q1"])
print(sum(len(f.stats.cache_misses) for f in (codec._encode, codec._decode)))
"""


def compile_in_processes(count, **env):
    jobs = [
        subprocess.Popen([sys.executable, "-c", COMPILE], env=os.environ | env, stdout=subprocess.PIPE)
        for _ in range(count)
    ]
    return sum(int(job.communicate(timeout=120)[0]) for job in jobs)


@pytest.mark.slow
def test_processes_that_start_together_compile_each_kernel_once(tmp_path):
    assert compile_in_processes(3, NUMBA_CACHE_DIR=str(tmp_path)) == 2


@pytest.mark.slow
def test_kernels_compile_where_no_cache_can_be_written(tmp_path):
    (tmp_path / "file").touch()
    nowhere = {
        "NUMBA_CACHE_DIR": str(tmp_path / "file/cache"),
        "NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator",
    }
    assert compile_in_processes(1, **nowhere) == 2
