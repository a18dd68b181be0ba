"""Compare the ranks' variables."""

import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from hvdtrain.cluster.world import name_ranks
from hvdtrain.errors import HvdtrainError
from hvdtrain.library import session as sessions
from hvdtrain.library.collectives import describe


def differing_ranks(arrays: Iterable[Any]) -> list[list[int]]:
    """For each array, the ranks on which it differs from rank 0's. Collective."""
    digests = [hashlib.sha256(np.asarray(array).tobytes()).digest() for array in arrays]
    world = sessions.current().world
    columns = zip(*world.gather(digests), strict=True)
    return world.broadcast(
        [[r for r, digest in enumerate(column) if digest != column[0]] for column in columns]
    )


def check_replicas(variables: Iterable[Any]) -> None:
    """Raise on every rank unless all hold bit-identical `variables`, such as `model.trainable_variables`."""
    session, variables = sessions.current(), list(variables)
    session.lockstep.meet(f"check_replicas of {describe(variables)}")
    drifted = {index: ranks for index, ranks in enumerate(differing_ranks(variables)) if ranks}
    if not drifted:
        return
    first, ranks = next(iter(drifted.items()))
    name = session.world.broadcast(getattr(variables[first], "path", None) or variables[first].name)
    with session.world.agree():
        raise HvdtrainError(
            f"the replicas have drifted apart in {len(drifted)} of {len(variables)} variables: {name} on "
            f"{name_ranks(ranks, session.world.hosts)} differs from rank 0's. Broadcast the variables at the "
            "start, and pass every update through DistributedOptimizer or DistributedGradientTape"
        )
