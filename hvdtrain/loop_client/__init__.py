"""Shares a script's own training loop under `hvdtrain run`: each `tf.function` that works on a batch.

TensorFlow traces the function, checks its arguments and creates its variables as it always does. Only the
run of the finished graph is taken over.

Start reading at `hooks.py`, which notices traces and calls. `tracing.py` marks a trace's gradients, and
`steps.py` runs a call, as a `SharedFunction` or on rank 0. A function that reads a data set by itself is
cut into steps by `pieces.py`, and run by `drivers.py`. `reports.py` and `run_folder.py` tell the user.
"""

from hvdtrain.loop_client.hooks import share_own_loops

__all__ = ["share_own_loops"]
