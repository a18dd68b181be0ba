"""A script's choice of GPUs. The ranks and TensorFlow's context are real, and the GPUs are simulated."""

import os
import sys
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
import tensorflow as tf
from tensorflow.python.client import device_lib
from tensorflow.python.eager import context as eager

from hvdtrain.errors import InputError
from hvdtrain.parallel.tensorflow import cpu_kernels, devices
from hvdtrain.parallel.tensorflow.devices import Devices, devices_in_use
from hvdtrain.patches import probes
from hvdtrain.runner import gpus as script_gpus
from tests.devices.simulated_gpus import four_gpus
from tests.launch import ROOT, run_ranks
from tests.ranks import Ranks, on

TWO = Ranks(2, "mpi")
SPELLINGS = (tf.config, tf.config.experimental, tf.compat.v1.config, tf.compat.v1.config.experimental)


@contextmanager
def new_rank(world, *, under_run=True):
    """A context that has run no op yet, and in which this rank has taken its card."""
    context = eager.Context()
    with ExitStack() as stack:
        stack.enter_context(four_gpus())
        stack.enter_context(mock.patch.object(eager, "context", lambda: context))
        stack.enter_context(mock.patch.dict(os.environ))
        stack.callback(cpu_kernels.use_on_this_rank, on_cpu=True)
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        gpus = tf.config.list_physical_devices("GPU")
        job = SimpleNamespace(world=world, devices=devices._take_gpu(world, tf, gpus, threads=1))
        unaware = stack.enter_context(ExitStack())
        if under_run:
            script_gpus.keep_own_gpu(unaware, job)
        yield SimpleNamespace(context=context, gpus=gpus, job=job, init=unaware.close)


def own_card(world):
    return Devices(f"card {world.rank}", True, 1, False, world.rank, (8, 0))


@on(TWO)
def test_whatever_a_script_chooses_each_rank_keeps_its_card_with_growth(world):
    def choose_in_every_way():
        for config in SPELLINGS:
            for chosen in (gpus[0], gpus[2:], gpus):
                config.set_visible_devices(chosen, "GPU")
                assert config.get_visible_devices("GPU") == [gpus[world.rank]]
            config.set_visible_devices([*config.list_physical_devices("CPU"), gpus[0]])
        for gpu in gpus:
            tf.config.experimental.set_memory_growth(gpu, gpu is gpus[0])
        assert tf.config.experimental.get_memory_growth(gpus[0])

    with new_rank(world) as rank:
        gpus = rank.gpus
        os.environ["CUDA_VISIBLE_DEVICES"] = "0"
        choose_in_every_way()
        tf.config.list_logical_devices()
        assert probes.probe_devices()
        choose_in_every_way()  # The runtime has started, so only calls that change nothing are allowed.
        options = rank.context.config.gpu_options
        assert (options.visible_device_list, options.allow_growth) == (str(world.rank), True)
        assert devices_in_use(world, rank.job.devices) == rank.job.devices == own_card(world)
        with pytest.raises(ValueError, match="Unrecognized device"):
            tf.config.set_visible_devices("GPU:0", "GPU")


@on(TWO)
def test_a_memory_limit_applies_to_each_ranks_own_card(world):
    limit = [tf.config.LogicalDeviceConfiguration(memory_limit=1024)]
    for setter in (
        tf.config.set_logical_device_configuration,
        tf.config.experimental.set_virtual_device_configuration,
    ):
        with new_rank(world) as rank:
            setter(rank.gpus[0], logical_devices=limit)
            tf.config.experimental.set_memory_growth(rank.gpus[1], True)
            assert tf.config.get_logical_device_configuration(rank.gpus[0]) == limit
            options = rank.context.config.gpu_options
            assert (options.visible_device_list, options.allow_growth) == (str(world.rank), False)
            assert [each.memory_limit_mb for each in options.experimental.virtual_devices] == [[1024]]


@on(TWO)
def test_a_script_that_hides_the_gpus_gets_the_cpu(world):
    for hide in (
        lambda: tf.config.set_visible_devices([], "GPU"),
        lambda: tf.config.set_visible_devices(tf.config.list_physical_devices("CPU")),
        lambda: os.environ.update(CUDA_VISIBLE_DEVICES="-1"),
        lambda: os.environ.update(CUDA_VISIBLE_DEVICES=""),
    ):
        with new_rank(world) as rank:
            hide()
            tf.config.list_logical_devices()
            assert rank.context.config.device_count["GPU"] == 0
            assert rank.job.devices == devices_in_use(world, own_card(world)) == Devices(None, False, 1)


@on(TWO)
def test_old_sessions_and_device_lists_open_the_ranks_own_card(world):
    config = tf.compat.v1.ConfigProto(gpu_options={"visible_device_list": "0"})
    with mock.patch.object(device_lib, "list_local_devices", return_value=[]) as listing, new_rank(world):
        tf.test.gpu_device_name()
        with tf.compat.v1.Session(graph=tf.Graph(), config=config) as session:
            for used in (session._config, listing.call_args.args[0]):
                options = used.gpu_options
                assert (options.visible_device_list, options.allow_growth) == (str(world.rank), True)
    assert config.gpu_options.visible_device_list == "0"


@on(TWO)
@pytest.mark.parametrize("under_run", [False, True])
def test_a_script_that_knows_its_ranks_chooses_for_itself(world, under_run):
    with new_rank(world, under_run=under_run) as rank:
        for gpu in rank.gpus:
            tf.config.experimental.set_memory_growth(gpu, True)
        rank.init()

        def after_choosing(chosen):
            tf.config.set_visible_devices(chosen, "GPU")
            return devices_in_use(world, rank.job.devices)

        assert after_choosing(rank.gpus[world.local_rank]) == own_card(world)
        moved = after_choosing(rank.gpus[2 + world.local_rank])
        assert (moved.cuda_index, moved.own_gpu) == (2 + world.rank, True)
        assert rank.context.config.gpu_options.allow_growth
        assert after_choosing(rank.gpus[0]) == Devices("card 0", False, 1, True, 0, (8, 0))
        assert after_choosing(rank.gpus[::-1]).shared_gpu
        with pytest.raises(InputError, match=r"no GPU for rank 0.*Hide the GPUs from all ranks"):
            after_choosing(rank.gpus[: world.rank])


@on(TWO)
def test_a_deterministic_run_fixes_nccls_algorithm_unless_the_user_has(world):
    with mock.patch.dict(os.environ), mock.patch.object(tf.config.experimental, "enable_op_determinism"):
        os.environ.pop("NCCL_ALGO", None)
        devices.load_tensorflow(world)
        assert "NCCL_ALGO" not in os.environ
        devices.load_tensorflow(world, deterministic=True)
        assert os.environ["NCCL_ALGO"] == "Ring"
        os.environ["NCCL_ALGO"] = "Tree"
        devices.load_tensorflow(world, deterministic=True)
        assert os.environ["NCCL_ALGO"] == "Tree"


SCRIPT = """
import os
os.environ["CUDA_VISIBLE_DEVICES"] = "1"
import tensorflow as tf
from hvdtrain import job as jobs

gpus = tf.config.list_physical_devices("GPU")
tf.config.set_visible_devices(gpus[0], "GPU")
tf.config.set_logical_device_configuration(gpus[0], [tf.config.LogicalDeviceConfiguration(1024)])
assert int(tf.ones([], tf.int32) + 1) == 2
assert tf.config.get_visible_devices("GPU") == [gpus[jobs.rank()]]
"""


@pytest.mark.extra
def test_hvdtrain_run_lets_a_script_configure_its_gpu(tmp_path):
    """That is possible only if nothing has run an op before the script begins."""
    (tmp_path / "script.py").write_text(SCRIPT)
    command = (sys.executable, "-m", "tests.devices.simulated_gpus", "run", tmp_path / "script.py")
    result = run_ranks(2, *command, env={"PYTHONPATH": ROOT, "PYTHONHASHSEED": 0})
    assert result.returncode == 0, result.stderr
    assert (result.stdout + result.stderr).count("each rank keeps the one that it was given") == 1
