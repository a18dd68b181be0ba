"""hvdtrain's real training step, on one resident batch."""

import itertools
from contextlib import closing
from functools import partial

from benchmarks.peers import MODELS, Steps
from hvdtrain import cluster
from hvdtrain.cli.train import parse_training
from hvdtrain.parallel.tensorflow.devices import load_tensorflow
from hvdtrain.recipe_client.plan import make_plan
from hvdtrain.recipe_client.position import RecipePosition
from hvdtrain.trainer.timing import StepTimer


def steps(name: str, wire: str) -> Steps:
    model, world = MODELS[name], cluster.start()
    flags = f"--dataset synthetic --num-classes {model.classes} --batch-size {model.batch} {wire}"
    recipe, settings = parse_training([name, *flags.split(), "--lr-scaling=none", f"--epoch-size={2**40}"])
    plan = make_plan(world, name, recipe, settings)
    devices = load_tensorflow(world)
    from hvdtrain.recipe_client.assembly import assemble
    from hvdtrain.recipe_client.benchmark import step_without_exchange
    from hvdtrain.recipe_client.stepper import Stepper, batches_from, step_inputs

    with closing(batches_from(plan, RecipePosition(), world.rank, world.size)) as batches:
        resident = next(batches)
    step = assemble(world, devices, plan)
    for train in (step_without_exchange(step.model, step.plan, world.size), step):
        stepper = Stepper(train, RecipePosition())
        inputs = step_inputs(train, stepper.position, (resident for _ in itertools.count()))
        yield partial(StepTimer(stepper).step, inputs)
    cluster.stop()
