"""Rank 0 decides what is in each batch, and as little of it as can be travels."""

import os
import random
import shutil
import time
from pathlib import Path
from unittest import mock

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from hvdtrain import job as jobs
from hvdtrain.keras_client import input_watch
from hvdtrain.keras_client.feeding import arrays, files, py_datasets
from hvdtrain.keras_client.resume.ledger import ledgers
from tests.library.steps import compiled
from tests.library.test_speed import decode, pipeline, write_images
from tests.ranks import on, slow
from tests.scripts.serving import as_a_script, assert_like_plain_keras, ranks, workers_on_another_host

pytestmark = [pytest.mark.extra, on(ranks(3, "mpi"), slow(ranks(2, "mpi")))]
ROWS = np.random.default_rng(0).normal(size=(96, 4096))


def on_images(data, *middle, **options):
    stack = [layers.Rescaling(1 / 255), layers.Flatten(), *middle, layers.Dense(3, "softmax")]
    model = keras.Sequential([keras.Input((8, 8, 3)), *stack])
    model.compile(keras.optimizers.SGD(0.002), "sparse_categorical_crossentropy")
    history = model.fit(data, epochs=2, verbose=0, shuffle=False, **options).history
    return history, model.evaluate(data, verbose=0), model.predict(data, verbose=0), model.get_weights()


def on_rows(*data, **options):
    model = compiled(
        keras.Sequential([keras.Input((4096,)), layers.Dense(1)]), optimizer=keras.optimizers.SGD(1e-4)
    )
    return model.fit(*data, verbose=0, **options).history, model.get_weights()


def bytes_sent():
    workers = jobs.current().workers
    return workers.rows.bytes_sent if workers else 0


@pytest.mark.parametrize("name", ["folders", "shuffle, map, batch", "map, shuffle, batch"])
def test_paths_travel_and_not_pixels(world, name):
    def script():
        # A step that mixes rows needs the other ranks' images too.
        middle = [layers.Lambda(lambda x: x + x[::-1])] * (name == "map, shuffle, batch")
        results = on_images(
            pipeline(name), *middle, class_weight={0: 1, 1: 2, 2: 3} if name == "folders" else None
        )
        assert bytes_sent() < 10 * 8 * 8 * 3 * 4  # A last batch of one row is rank 0's to decode.
        return results

    write_images(world)
    with workers_on_another_host(world):
        assert not [each for each in assert_like_plain_keras(script) if "alone" in each]


@pytest.mark.parametrize("fault", ["missing", "first", "later"])
def test_rank_0_decodes_what_a_worker_has_not_or_has_in_another_version(world, fault):
    def script():
        paths = tf.data.Dataset.from_tensor_slices([f"{n % 3}/{n}.png" for n in range(45)])
        return on_images(paths.map(lambda name: decode("images/" + name)).batch(6))

    write_images(world)
    os.mkdir(own := f"disk of {world.rank}")
    if world.is_chief or fault != "missing":
        shutil.copytree("images", f"{own}/images", copy_function=shutil.copy)
    if world.rank and fault != "missing":
        for n in range(0 if fault == "first" else 30, 45):
            shutil.copy("images/1/1.png", f"{own}/images/{n % 3}/{n}.png")
    world.barrier()
    os.chdir(own)
    with workers_on_another_host(world), mock.patch.object(files, "enter"):
        assert_like_plain_keras(script)


def test_a_fit_on_files_resumes_within_an_epoch(world):
    def stop(batch, logs):
        calls.append(batch)
        if len(calls) == 21:
            raise ZeroDivisionError

    def broken_off():
        with pytest.raises(ZeroDivisionError):
            on_images(
                pipeline("folders"), callbacks=[keras.callbacks.LambdaCallback(on_train_batch_end=stop)]
            )

    write_images(world)
    calls, stored = [], {"output_dir": "run", "checkpoint_every": 5}
    as_a_script(broken_off, **stored)
    ledgers().clear()
    assert_like_plain_keras(lambda: on_images(pipeline("folders")), **stored)


@pytest.mark.parametrize("kind", ["arrays", "large arrays", "a pipeline"])
def test_a_row_travels_to_a_host_once(world, kind):
    def script():
        if kind == "a pipeline":
            rows = tf.data.Dataset.from_tensor_slices(np.float32(ROWS)).shuffle(96).batch(24)
            results = on_rows(rows.map(lambda x: (x, x[:, 0])), epochs=6, shuffle=False)
        else:
            results = on_rows(ROWS, ROWS[:, 0], batch_size=24, epochs=6)
        share = bytes_sent() / (4 * ROWS.size)
        assert not jobs.current().workers or 0.49 < share < 1.01, share
        return results

    least = 0 if kind == "large arrays" else arrays._LEAST_BYTES
    with workers_on_another_host(world), mock.patch.object(arrays, "_LEAST_BYTES", least):
        assert_like_plain_keras(script)


class Slow(keras.utils.PyDataset):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.order, self.built = kind, np.arange(len(ROWS)), 0

    def __len__(self):
        return 12

    def __getitem__(self, index):
        time.sleep(0.03)
        rows = ROWS[self.order[8 * index : 8 * index + 8]]
        if self.kind == "draws":
            rows = rows * np.random.uniform(0.5, 1)
        elif self.kind == "draws with Python":
            rows = rows * random.random()
        elif self.kind == "counts":
            self.built += 1
            rows = rows / self.built
        elif self.kind == "reshuffles late" and index == 7:
            self.order = np.roll(self.order, 1)
        elif self.kind == "writes":
            with open(f"{os.getpid()}.log", "a") as file:
                file.write("built\n")
        return rows, rows[:, 0]

    def on_epoch_end(self):
        np.random.shuffle(self.order)


@pytest.mark.parametrize("kind", ["plain", "draws", "counts", "reshuffles late", "writes"])
def test_a_py_dataset_is_built_in_turn_only_if_a_copy_gives_the_same(world, kind):
    real, own = py_datasets.RoundRobinBuilder._build, []

    def counted(builder, index):
        own.append(index)
        return real(builder, index)

    with mock.patch.object(py_datasets.RoundRobinBuilder, "_build", counted):
        assert_like_plain_keras(lambda: on_rows(Slow(kind), epochs=3))
    if world.is_chief and kind != "reshuffles late":
        assert len(own) <= 36 / world.size + 4 if kind == "plain" else len(own) == 36
    assert len(list(Path().glob("*.log"))) == (kind == "writes")


class FromFiles(keras.utils.PyDataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        time.sleep(0.03)
        with h5py.File(f"{index}.h5") as file:
            return file["rows"][:], file["rows"][:, 0]


def test_a_stale_file_that_c_code_reads_is_found_though_only_its_middle_differs(world):
    os.mkdir(own := f"disk of {world.rank}")
    os.chdir(own)
    for index in range(12):
        with h5py.File(f"{index}.h5", "w") as file:
            file["before"] = np.zeros(1 << 14)
            file["rows"] = ROWS[8 * index : 8 * index + 8] * (9 if world.rank and index > 5 else 1)
            file["after"] = np.zeros(1 << 14)
        os.utime(f"{index}.h5", (world.rank, world.rank))
    with mock.patch.object(files, "enter"):
        assert_like_plain_keras(lambda: on_rows(FromFiles(), epochs=2))


def test_one_line_says_when_a_generator_or_the_link_bounds_the_steps(world):
    def slowly():
        for start in range(30):
            time.sleep(0.05)
            yield ROWS[start : start + 6], ROWS[start : start + 6, 0]

    def over_a_slow_link():
        if workers := jobs.current().workers:
            workers.link_speed = 1e5
        return on_rows((ROWS[n : n + 60], ROWS[n : n + 60, 0]) for n in range(30))

    with mock.patch.object(input_watch, "_SECONDS", 0.0), workers_on_another_host(world):
        (said,) = assert_like_plain_keras(lambda: on_rows(slowly()))
        assert said.startswith("the steps wait for the input, which rank 0 makes") and "PyDataset" in said
        with mock.patch.object(input_watch, "_SHARE", 1.0):
            (said,) = assert_like_plain_keras(over_a_slow_link)
        assert said.startswith("the steps wait for the link") and "uint8" in said


@pytest.mark.parametrize("seeded", [False, True])
def test_python_s_draws_are_shared_out_unless_it_has_a_seed(world, seeded):
    def script():
        random.setstate(py_datasets._unseeded.getstate())
        random.seed(0) if seeded else random.getrandbits(10**6)
        tf.random.set_seed(None)
        with mock.patch.object(np.random, "get_bit_generator", np.random.MT19937):
            builder = py_datasets.RoundRobinBuilder(jobs.current(), Slow("draws with Python"))
            batches = list(builder.batches(iter([0] * 12)))
        assert len({each[1][0] for each in batches}) == 12
        assert bool(builder.fallback_reason) == seeded

    as_a_script(script)
