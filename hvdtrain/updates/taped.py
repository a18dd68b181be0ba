"""Remembers the gradients that a distributed tape has exchanged, so that no optimizer does so again."""

from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakValueDictionary

import tensorflow as tf

from hvdtrain import job as jobs
from hvdtrain.exchange.formats import WireFormat
from hvdtrain.job.sync import JoinFiller
from hvdtrain.parallel.replica import checksum
from hvdtrain.patches.compat import variable_id
from hvdtrain.updates.gradients import send_zeros

#: For each variable's id: the wire format of the distributed tape that gave its gradient, and that gradient.
taped_wires: Callable[[], dict[str, WireFormat]] = jobs.per_job(dict)
taped_gradients: Callable[[], WeakValueDictionary[str, Any]] = jobs.per_job(WeakValueDictionary)


def were_reduced(gradients: Sequence[Any], variables: Sequence[Any]) -> Any:
    """Whether a distributed tape has exchanged these gradients already. The answer may be a tensor."""
    given = {variable_id(v): g for g, v in zip(gradients, variables, strict=True) if g is not None}
    if not (given and jobs.is_distributed() and given.keys() <= taped_wires().keys()):
        return False
    if all(taped_gradients().get(key) is gradient for key, gradient in given.items()):
        return True
    # These are not the tape's tensors. They may have been clipped since, or come from another function or
    # from a plain tape. They count as exchanged if their values are the same on all ranks.
    synchronizer, local_ids = jobs.current().synchronizer, jobs.current().local_ids
    shared = tf.nest.flatten([g for key, g in given.items() if key not in local_ids], expand_composites=True)

    def sync(*values: tf.Tensor) -> bool:
        value, filler = list(map(checksum, values)), JoinFiller(send_zeros, (), False)
        return synchronizer.sync("an update after a distributed tape", value=value, filler=filler).same

    return synchronizer.in_order(sync, [each for each in shared if each is not None])
