"""Runs a function through `SharedStep` and as one process would, and shows the plans that were made."""

import contextlib
from unittest import mock

import numpy as np
import tensorflow as tf

from hvdtrain import job as jobs
from hvdtrain.sharing import OwnRows, Results, SharedStep, SharingOptions, lowering, program
from hvdtrain.sharing.layouts import AS_HELD, Partial, Split

#: Three ranks get 1, 2 and 2 of these rows.
ROWS = 5


def shared(function, **options):
    return SharedStep(jobs.current(), _unconverted(function), SharingOptions(**options))


def alone(function, **options):
    return tf.function(_unconverted(function), reduce_retracing=True, **options)


def _unconverted(function):
    return tf.autograph.experimental.do_not_convert(lambda batch: function(batch))


def normal(*shape, seed=0):
    return tf.constant(np.random.default_rng([seed, *shape]).normal(size=shape), tf.float32)


def any_rows(batch):
    return tf.nest.map_structure(lambda each: tf.TensorSpec([None, *each.shape[1:]], each.dtype), batch)


@contextlib.contextmanager
def recorded_plans():
    """Collect each program's planned block.

    Two things are turned off that would hide a wrong rule: computing light ops again from the whole batch,
    and planning a step anew for the shapes of its rows where the trace leaves them open.
    """
    blocks, summarize = [], program.summarize

    def record(block, *rest):
        blocks.append(block)
        return summarize(block, *rest)

    with (
        mock.patch.object(program, "summarize", record),
        mock.patch.object(lowering, "_MOST_RECOMPUTED", 0),
        mock.patch("hvdtrain.sharing.step._has_open_sizes", return_value=False),
    ):
        yield blocks


def runs_split(node):
    return any(isinstance(each, Split) for each in _layouts(node))


def runs_on_terms(node):
    return any(isinstance(each, Partial) for each in node.choice.inputs)


def _layouts(node):
    pairs = zip(node.inputs, node.choice.inputs, strict=True)
    return [*(value.layout if want == AS_HELD else want for value, want in pairs), *node.choice.outputs]


def gathers(node):
    """Whether the node needs other ranks' rows."""
    pairs = zip(node.inputs, node.choice.inputs, strict=True)
    return any(
        isinstance(value.layout, Split) and want not in (value.layout, AS_HELD) for value, want in pairs
    )


def assert_same(found, expected, name="", tolerance=2e-5):
    """Compare two structures of tensors. The tolerance is relative to a tensor's largest value."""
    tf.nest.assert_same_structure(found, expected, expand_composites=True)
    for ours, theirs in zip(*(tf.nest.flatten(each, True) for each in (found, expected)), strict=True):
        if theirs is None:
            assert ours is None, name
            continue
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), name
        if not (theirs.dtype.is_floating or theirs.dtype.is_complex):
            np.testing.assert_array_equal(ours, theirs, name)
            continue
        relative = max(tolerance, 2e-2 if theirs.dtype.size == 2 else 0)
        ours, theirs = (np.asarray(each).astype(complex) for each in (ours, theirs))
        largest = np.abs(theirs[np.isfinite(theirs)]).max(initial=1)
        np.testing.assert_allclose(ours, theirs, relative, relative * largest, err_msg=name)


def differences(world, step, batch, spec=None, tolerance=2e-5):
    """By each entry of the dict that a step returns, how it differs from its own trace on the whole batch."""
    shard = step.cut(batch)
    expected = step.trace(shard, spec)(batch)
    start, end, total = *shard.edges[world.rank : world.rank + 2], shard.edges[-1]

    def comparable(ours, theirs):
        if not isinstance(ours, OwnRows):
            return ours, theirs
        return ours.rows, theirs[len(theirs) // total * start : len(theirs) // total * end]

    found = {}
    for name, results in step(shard, Results.OWN_ROWS, spec).items():
        try:
            for pair in zip(tf.nest.flatten(results), tf.nest.flatten(expected[name]), strict=True):
                assert_same(*comparable(*pair), tolerance=tolerance)
        except AssertionError as error:
            found[name] = str(error)[:400]
    return found


def check(function, *batches, spec=None, tolerance=2e-5, **options):
    """Assert that a function with no state gives one process's results. Return the step and its last plan."""
    step, reference = shared(function, **options), alone(function, jit_compile=options.get("compiles"))
    with recorded_plans() as blocks:
        for batch in batches:
            assert_same(step(batch, spec=spec), reference(batch), tolerance=tolerance)
    return step, blocks[-1]


def with_gradients(function, sources):
    """The function's results, and the gradients of a sum in which each of their values has its own weight."""
    with tf.GradientTape() as tape:
        tape.watch(sources)
        results = tf.nest.flatten(function())
    floats = [each for each in results if each.dtype.is_floating]
    gradients = tape.gradient(floats, sources, list(map(tf.cos, floats)))
    return results + [tf.convert_to_tensor(each) for each in gradients if each is not None]
