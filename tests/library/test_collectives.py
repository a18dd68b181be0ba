from functools import partial
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

import hvdtrain.keras as hvd_keras
import hvdtrain.tensorflow as hvd
from hvdtrain.errors import HvdtrainError, InputError
from tests.ranks import Ranks, extra, on, slow

pytestmark = on(
    Ranks(2, "mpi"),
    slow(Ranks(3, "mpi")),
    slow(Ranks(3, "horovod")),
    extra(Ranks(3, "nccl", one_thread=True)),
)


def test_ranks(world):
    assert (
        hvd.size() == world.size and hvd.is_homogeneous() and (hvd.cross_rank(), hvd.cross_size()) == (0, 1)
    )
    ops = tf.function(lambda: [hvd.rank_op(), hvd.local_rank_op(), hvd.size_op(), hvd.local_size_op()])()
    assert ops == [world.rank] * 2 + [world.size] * 2
    assert hvd.allgather_object((hvd.rank(), hvd.local_rank(), hvd.local_size())) == [
        (r, r, world.size) for r in range(world.size)
    ]


def test_allreduce(world):
    expected = sum(range(world.size + 1))
    for wrap in (lambda function: function, tf.function):
        for dtype in (tf.float32, tf.float64, tf.float16, tf.int32, tf.int64):
            total = wrap(lambda x: hvd.allreduce(x, op=hvd.Sum))(tf.constant([[world.rank + 1] * 3], dtype))
            assert total.dtype == dtype
            assert_array_equal(total, [[expected] * 3])
        assert_allclose(wrap(hvd.allreduce)(tf.constant(world.rank + 1.0)), expected / world.size, rtol=1e-6)
    assert hvd.allreduce(world.rank + 1) == expected // world.size
    assert (
        hvd.allreduce(world.rank + 1.0, average=False, prescale_factor=2, postscale_factor=0.25)
        == expected / 2
    )
    assert hvd.allreduce(tf.zeros((0, 2))).shape == (0, 2)
    assert hvd_keras.allreduce(np.float64(world.rank + 1), "named", op=hvd.Sum) == expected
    assert_allclose(hvd.allreduce(keras.Variable([2.0])), [2.0], rtol=1e-6)
    for half in (hvd.Compression.fp16, hvd.Compression.bf16):
        mean = hvd.allreduce(tf.constant([60_000.0, 1.2345]), compression=half)
        assert mean.dtype == tf.float32 and abs(mean[1] - 1.2345) > 1e-5
        assert_allclose(mean, [60_000, 1.2345], rtol=1e-2)


def test_half_precision_is_scaled_and_summed_in_single(world):
    total = hvd.allreduce(tf.constant(60_000, tf.float16), op=hvd.Sum, prescale_factor=1e-8)
    assert_allclose(total, 6e-4 * world.size, rtol=1e-3)
    assert hvd.allreduce(tf.constant(60_000, tf.float16)) == 60_000
    # Hop by hop, each 1 would be lost against the 256, and a share of the mean would be rounded.
    terms = np.where(np.eye(world.size, dtype=bool), 256.0, 1.0).astype("float32")
    rounded_once = tf.cast(terms.sum(0), tf.bfloat16).numpy().astype("float32")
    assert_array_equal(
        hvd.allreduce(terms[world.rank], op=hvd.Sum, compression=hvd.Compression.bf16), rounded_once
    )
    values = tf.cast(tf.cast(tf.linspace(1.0, 2.0, 129), tf.bfloat16), tf.float32)
    assert_array_equal(hvd.allreduce(values, compression=hvd.Compression.bf16), values)


def test_broadcasting_a_model_leaves_each_rank_its_dropout(world):
    model = keras.Sequential([keras.Input((50,)), keras.layers.Dropout(0.5, seed=world.rank)])
    hvd.broadcast_variables(model.variables, 0)
    masks = hvd.allgather_object(model(tf.ones((1, 50)), training=True).numpy().tobytes())
    assert len(set(masks)) == world.size


def test_sparse_allreduce(world):
    own = tf.IndexedSlices(
        tf.ones((world.rank + 1, 2)), tf.range(world.rank + 1), tf.constant([world.size, 2])
    )
    mean = hvd.allreduce(own)
    assert isinstance(mean, tf.IndexedSlices)
    assert_allclose(tf.convert_to_tensor(mean)[:, 0], np.arange(world.size, 0, -1) / world.size, rtol=1e-6)


def test_allgather_and_broadcast(world):
    for wrap in (lambda function: function, tf.function):
        rows = wrap(lambda x: hvd.allgather(x))(tf.fill((world.rank, 2), world.rank))
        assert_array_equal(rows[:, 0], [r for r in range(world.size) for _ in range(r)])
        assert_array_equal(
            wrap(lambda x: hvd.broadcast(x, world.size - 1))(tf.constant([world.rank])), [world.size - 1]
        )
    assert_array_equal(hvd_keras.allgather([world.rank == 0]), np.arange(world.size) == 0)
    assert hvd_keras.broadcast(world.rank + 5, 0) == 5


def test_collectives_have_horovods_gradients(world):
    expected = sum(range(world.size + 1))
    x = tf.constant([1.0])
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(x)
        reduced = hvd.allreduce(x) * (world.rank + 1)
        gathered = hvd.allgather(x) * (world.rank + 1) * tf.range(1.0, world.size + 1)
        sent = hvd.broadcast(x, 0) * (world.rank + 1)
    assert_allclose(tape.gradient(reduced, x), [expected / world.size], rtol=1e-6)
    assert_allclose(tape.gradient(gathered, x), [expected / world.size * (world.rank + 1)], rtol=1e-6)
    assert_allclose(tape.gradient(sent, x), [expected / world.size if world.rank == 0 else 0], rtol=1e-6)


def test_variables_and_objects(world):
    for wrap in (lambda function: function, tf.function):
        variables = [
            keras.Variable(np.full((2, 3), world.rank, "float32")),
            keras.Variable(np.array([world.rank], "uint32"), dtype="uint32", trainable=False),
            tf.Variable(world.rank, dtype=tf.int64),
            tf.Variable(world.rank == 1),
            tf.Variable(tf.cast([world.rank], tf.bfloat16)),
        ]
        wrap(lambda: hvd.broadcast_variables(variables, root_rank=1))()  # noqa: B023
        assert all((np.asarray(variable) == 1).all() for variable in variables)
        words = tf.Variable([["a" * world.rank, "\0é"]])
        (returned,) = wrap(lambda: hvd.broadcast_([words], 1))()  # noqa: B023
        assert returned.numpy().tolist() == words.numpy().tolist() == [[b"a", "\0é".encode()]]
        hvd.check_replicas([words])
    assert hvd.broadcast_object({"from": world.rank}) == {"from": 0}
    assert hvd.broadcast_object({"from": world.rank}, world.size - 1) == {"from": world.size - 1}
    with pytest.raises(ValueError, match="root_rank must be"):
        hvd.broadcast_object(0, world.size)


@pytest.mark.parametrize("traced", [False, True])
def test_mismatches_raise_on_every_rank(world, traced):
    wrap = partial(tf.function, autograph=False) if traced else lambda function: function
    for call, message in [
        (lambda: hvd.allreduce(tf.zeros(world.rank + 1)), r"rank 0 on .*shape \[1\].*shape \[2\]"),
        (lambda: hvd.allreduce(1.0, name="accuracy" if world.rank else "loss"), "'loss'.*'accuracy'"),
        (lambda: hvd.allreduce(1.0, op=hvd.Min if world.rank else hvd.Max), "Max.*Min"),
        (lambda: hvd.alltoall(tf.ones(world.size, tf.int32 if world.rank else tf.float32)), "float32.*int32"),
        (lambda: hvd.reducescatter(tf.zeros(world.rank + 1)), "reducescatter"),
        (lambda: hvd.grouped_allgather([1] * (world.rank + 1))[0], "1 of 1.*1 of 2"),
    ][: 4 if traced else None]:
        with pytest.raises(tf.errors.FailedPreconditionError, match=f"(?s){message}") as raised:
            wrap(call)()
        assert isinstance(raised.value, HvdtrainError) and str(raised.value).startswith(
            "the ranks are out of"
        )
    with pytest.raises(HvdtrainError, match="allgather_object"):
        hvd.allgather_object(1) if world.rank else hvd.broadcast(1, 0)
    for call in (
        lambda: hvd.alltoall(tf.ones(world.size + 1)),
        lambda: hvd.alltoall(tf.ones(1), [1] * world.size),
        lambda: hvd.alltoall(tf.ones(9), [1]),
        lambda: hvd.reducescatter(1.0),
    ):
        with pytest.raises(tf.errors.InvalidArgumentError) as raised:
            wrap(call)()
        assert isinstance(raised.value, HvdtrainError)
    assert hvd.allreduce(1, op=hvd.Sum) == world.size


def test_drift_is_named(world):
    same, other = tf.Variable([1.0], name="same"), tf.Variable([1.0 + (world.rank == 1) * 2e-7], name="other")
    hvd.check_replicas([same])
    with pytest.raises(HvdtrainError, match=r"1 of 2 variables: other:0 on rank 1 on"):
        hvd.check_replicas([same, other])


def test_shards_are_equal_and_disjoint(world):
    numbers = tf.data.Dataset.range(11)
    expected = list(range(world.rank, 11 - 11 % world.size, world.size))
    unknown = numbers.filter(lambda x: x >= 0)
    assert hvd.shard(list(range(11))) == list(hvd.shard(numbers)) == list(hvd.shard(unknown)) == expected
    assert hvd.shard(numbers).cardinality() == len(expected)
    assert list(hvd.shard(numbers.repeat()).take(2)) == expected[:2]
    nested = unknown.map(lambda x: ({"ragged": tf.range(x)}, x))
    assert [len(inputs["ragged"]) for inputs, _ in hvd.shard(nested)] == expected
    assert [each["x"] for each in hvd.shard(unknown.map(lambda x: {"x": x}))] == expected
    inputs, labels = hvd.shard(({"x": np.arange(11)}, tf.range(11)))
    assert list(inputs["x"]) == list(labels) == expected
    for data, message in [([1], "cannot shard 1"), ((np.zeros(8), np.zeros(9)), "one length")]:
        with pytest.raises(ValueError, match=message):
            hvd.shard(data)
    with pytest.raises(TypeError, match="pass a tuple"):
        hvd.shard([np.zeros(8)] * world.size)


def test_a_pydataset_is_shared_by_the_batch(world):
    class Batches(keras.utils.PyDataset):
        epochs = 0

        def __len__(self):
            return 7

        def __getitem__(self, index):
            return np.array([10 * self.epochs + index])

        def on_epoch_end(self):
            self.epochs += 1

    share = hvd.shard(Batches(workers=2))
    share.on_epoch_end()
    assert share.workers == 2 and len(share) == 7 // world.size
    assert [batch[0] for batch in share] == list(range(10 + world.rank, 17 - 7 % world.size, world.size))


def test_a_pydataset_must_shuffle_alike_on_all_ranks(world):
    class Batches(keras.utils.PyDataset):
        def __init__(self, seed, at_once):
            super().__init__()
            self.random, self.order = np.random.default_rng(seed), np.arange(12)
            self.noise = np.random.default_rng(world.rank).random(5)
            if at_once:
                self.on_epoch_end()

        def __len__(self):
            return 12

        def __getitem__(self, index):
            return self.order[index : index + 1]

        def on_epoch_end(self):
            self.random.shuffle(self.order)

    share = hvd.shard(Batches(0, at_once=True))
    share.on_epoch_end()
    assert sorted(hvd.allgather(np.concatenate(list(share))).numpy()) == list(range(12))
    share = hvd.shard(Batches(world.rank, at_once=False))
    for call in (share.on_epoch_end, lambda: hvd.shard(Batches(world.rank, at_once=True))):
        with pytest.raises(InputError, match=r"rows of Batches\.order in another order"):
            call()


def test_data_in_another_order_on_each_rank_is_refused(world):
    from PIL import Image

    if world.is_chief:
        Path("images/cat").mkdir(parents=True)
        for index in range(12):
            Image.new("L", (2, 2), index).save(f"images/cat/{index}.png")
    world.barrier()
    tf.random.set_seed(None)
    np.random.seed(world.rank)
    images = partial(keras.utils.image_dataset_from_directory, "images", batch_size=None, verbose=False)
    numbers, own_order = tf.data.Dataset.range(12), np.random.default_rng(world.rank).permutation(12)

    def mapped(rows):
        np.save(path := f"{world.rank}-{len(rows)}.npy", rows)
        return np.load(path, mmap_mode="r")

    assert len(hvd.shard(mapped(np.arange(600)))) == 600 // world.size
    for data, cause in [
        (numbers.shuffle(12).batch(2), "with no seed"),
        (numbers.shuffle(12).repeat(), "with no seed"),
        (images(), "with another seed"),
        (mapped(own_order), "in another order"),
        (tf.data.Dataset.from_tensor_slices(own_order.astype(str)), "in another order"),
        ((np.ones((12, 5, 9)) * own_order[:, None, None], list(own_order)), "in another order"),
    ]:
        with pytest.raises(InputError, match=f"{cause}.*Shuffle after shard"):
            hvd.shard(data)
    seen = hvd.allgather([image[0, 0, 0] for image, _ in hvd.shard(images(seed=0))])
    assert sorted(seen.numpy()) == list(range(12))
    assert len(hvd.shard(np.random.normal(size=(12, 3)))) == 12 // world.size  # Other rows are no fault.
    if world.is_chief:
        assert len(hvd.shard(own_order)) == 12 // world.size  # Nor is one rank's call.
    assert hvd.allreduce(1, op=hvd.Sum) == world.size
