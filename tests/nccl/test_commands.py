"""The commands on the nccl engine, which on CPUs runs the GPU's programs over MPI."""

import dataclasses
import json
import re
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

from hvdtrain import job as jobs
from hvdtrain.errors import InputError
from hvdtrain.parallel.tensorflow import transfers
from hvdtrain.patches import compat
from hvdtrain.recipe_client import acceleration
from hvdtrain.recipe_client.assembly import assemble
from hvdtrain.recipe_client.backprop import example_batch
from hvdtrain.recipe_client.defaults import resolve
from hvdtrain.recipe_client.plan import make_plan
from hvdtrain.recipe_client.position import RecipePosition
from hvdtrain.recipe_client.stepper import Stepper, step_inputs
from hvdtrain.recipes import load_recipe
from hvdtrain.trainer.settings import USUAL_RATES
from hvdtrain.trainer.timing import StepTimer
from tests.commands import TINY, hvdtrain
from tests.ranks import Ranks, extra, on, slow

TWO, COMPILED = Ranks(2, "mpi"), "--engine nccl --xla"
ON_TWO = on(extra(TWO))


def assert_alike(ours, theirs, tolerance=2e-5):
    np.testing.assert_allclose(ours.weights(), theirs.weights(), atol=tolerance)
    for column in ("step", "epoch", "learning_rate", "loss", "skipped"):
        np.testing.assert_allclose(ours.column(column), theirs.column(column), atol=10 * tolerance)
    for column in ("train_loss", "val_loss"):
        np.testing.assert_allclose(
            ours.column(column, "epochs"), theirs.column(column, "epochs"), atol=10 * tolerance
        )


@pytest.mark.parametrize(
    ("command", "flags", "ranks"),
    [
        extra("normed --sync-batch-norm", COMPILED, 2),
        slow("normed --sync-batch-norm", COMPILED, 3),
        slow("normed --sync-batch-norm --accumulate 3", COMPILED, 2),
        slow("normed --sync-batch-norm", "--engine nccl", 2),
        slow("normed", COMPILED, 1),
        *(slow(f"plain --optimizer {name}", COMPILED, 2) for name in USUAL_RATES),
    ],
)
def test_it_gives_the_weights_of_the_mpi_engine(train, command, flags, ranks):
    """The data have a corrupt image, and each epoch ends with a short step."""
    ours, theirs = train(f"{command} {flags}", ranks=ranks), train(command, ranks=ranks)
    assert json.loads((ours.folder / "config.json").read_text())["engine"] == "nccl"
    assert_alike(ours, theirs, 2e-5 if "--optimizer" not in command else 2e-4)
    np.testing.assert_allclose(ours.column("bytes_sent"), theirs.column("bytes_sent"), atol=16)


@pytest.mark.extra
def test_a_run_resumes_exactly_wherever_it_was_saved(train):
    """The first steps overflow, so the loss scale changes while the host reads the results a step late."""
    command = f"overflowing {COMPILED} --precision mixed_float16 -q 1 --distributed-after 64 --epochs 3"
    unbroken, begun = train(command), train(f"{command} --max-steps 5 --checkpoint-every 2")
    resumed = train(command, resume=begun)
    assert resumed.summary["weights_sha256"] == unbroken.summary["weights_sha256"]
    np.testing.assert_array_equal(resumed.column("loss"), unbroken.column("loss"))
    sent = unbroken.column("bytes_sent")
    assert sent[0] == sent[1] > 5 * sent[2] == 5 * sent[-1]


@pytest.mark.extra
@pytest.mark.parametrize("flags", ["--optimizer adam", slow("--optimizer adam -q 1")])
def test_a_step_that_overflows_is_skipped_and_halves_the_loss_scale(train, flags):
    command = f"overflowing --precision mixed_float16 {flags}"
    ours, theirs = train(f"{command} {COMPILED}"), train(command)
    assert 2 < ours.summary["skipped_steps"] < 10
    np.testing.assert_array_equal(ours.column("skipped"), theirs.column("skipped"))
    assert ours.arrays()["optimizer/updates"] == ours.summary["steps"] - ours.summary["skipped_steps"]
    assert ours.summary["val_loss"] == pytest.approx(theirs.summary["val_loss"], rel=0.05)


@pytest.mark.extra
def test_the_benchmark_times_it(tmp_path):
    flags = f"--model {TINY}:plain {COMPILED} --num-batches 4 --num-warmup-batches 2 --json out.json"
    status, output = hvdtrain("benchmark", *flags.split(), cwd=tmp_path)
    result = json.loads((tmp_path / "out.json").read_text())
    assert (status, result["engine"], result["xla"]) == (0, "nccl", True) and "nan" not in output
    rows = [line.split()[0] for line in output.splitlines() if "\timages/sec" in line]
    assert rows == ["1", "4"]
    assert result["bytes_per_step"] > 4 * 8 * 8 * 3 * 32


def assembled(world, name, gpu=None, **flags):
    recipe = load_recipe(reference := f"{TINY}:{name}")
    plan = make_plan(world, reference, recipe, resolve(recipe, {"dataset": "synthetic", **flags}))
    return assemble(world, dataclasses.replace(jobs.current().devices, **(gpu or {})), plan)


@on(TWO)
def test_a_step_with_synchronized_batch_norm_is_one_xla_program(world):
    step = assembled(
        world,
        "noisy",
        engine="nccl",
        xla=True,
        sync_batch_norm=True,
        quantization_bits=4,
        precision="mixed_float16",
    )
    arguments = (*step.input_for(example_batch(step.plan, 16), RecipePosition()).tensors, False)
    traced = step.function.get_concrete_function(*arguments)
    assert traced.function_def.attr["_XlaMustCompile"].b
    assert not [name for name in compat.ops_in(traced.graph) if "PyFunc" in name]
    program = step.function.experimental_get_compiler_ir(*arguments)(stage="hlo")
    # For a branch or a loop, the host would have to wait for a GPU.
    assert not re.search(r" (conditional|while)\(", program)
    # Batch norm forward and back, the codes out and back, and the small tensors. Each follows the one before.
    assert len(re.findall(r'custom_call_target="hvdtrain_', program)) == 5


@ON_TWO
def test_the_host_queues_a_step_before_it_reads_the_one_before(world):
    step, position, events = assembled(world, "plain", engine="nccl", xla=True), RecipePosition(), []
    batch = example_batch(step.plan, 16)
    timer, inputs = (
        StepTimer(Stepper(step, position)),
        step_inputs(step, position, (batch for _ in range(99))),
    )
    with mock.patch.object(transfers, "to_device", lambda given: events.append(given) or given):
        recorded = [[each.step for each in timer.step(inputs)] for _ in range(4)]
        inputs.close()
    assert recorded == [[1], [], [2], [3]] and [each.step for each in timer.finish()] == [4]
    assert len(events) > 4, "the inputs are sent ahead of their steps"
    assert all(each.dtype != tf.int32 for each in tf.nest.flatten(events[0].tensors))


@ON_TWO
def test_on_a_gpu_xla_is_the_default_unless_it_cannot_be_had(world):
    def uses_xla(name="plain", gpu="a GPU", **flags):
        with mock.patch.object(acceleration, "log") as log:
            return assembled(world, name, {"gpu": gpu}, **flags).plan.settings.xla, str(log.info.call_args)

    assert uses_xla()[0]
    for flags in ({"gpu": None}, {"xla": False}, {"deterministic": True}, {"sync_batch_norm": True}):
        assert uses_xla(**flags) == (False, "None")
    compiled, said = uses_xla("stumbling")  # Only rank 1's model calls Python.
    assert not compiled and "PyFunc" in said
    with pytest.raises(InputError, match="--xla cannot compile on the mpi engine"):
        uses_xla(xla=True, sync_batch_norm=True)


@ON_TWO
def test_a_float32_run_hears_what_16_bits_would_gain(world):
    def advice(capability, half_seconds=1.0, **flags):
        with (
            mock.patch.object(acceleration, "log") as log,
            mock.patch.object(
                acceleration, "_seconds_to_multiply", lambda t: 3.0 if t == tf.float32 else half_seconds
            ),
        ):
            assembled(world, "plain", {"compute_capability": capability}, **flags)
        return "".join(call.args[0] % call.args[1:] for call in log.info.call_args_list)

    assert (
        bool(re.search("3.0 times as fast .* --precision mixed_bfloat16", advice((9, 0)))) == world.is_chief
    )
    assert ("mixed_float16" in advice((7, 0))) == world.is_chief
    assert (
        advice((6, 1)) == advice((7, 5), half_seconds=2.9) == advice((9, 0), precision="mixed_float16") == ""
    )
