"""Keeps each rank on its own GPU, whichever one a script that knows nothing of ranks asks for.

Every spelling of the functions in `tf.config` calls a method of TensorFlow's one context, so those methods
are replaced. CUDA itself goes on seeing all of the host's cards, as NCCL needs it to.
"""

import copy
import functools
import logging
import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import tensorflow as tf

from hvdtrain.job import Job
from hvdtrain.parallel.tensorflow import cpu_kernels
from hvdtrain.parallel.tensorflow.devices import Devices
from hvdtrain.patches import compat, patching

log = logging.getLogger(__name__)

_VARIABLE = "CUDA_VISIBLE_DEVICES"


def keep_own_gpu(undo: ExitStack, job: Job) -> None:
    """Until `undo` closes, any GPU that the script names stands for this rank's."""
    if job.devices.cuda_index is None:
        return
    context, own = compat.current_context(), _OwnGpu(job)

    def replace(stack: ExitStack, method: str, hook: Callable) -> None:
        stack.enter_context(
            patching.replaced(context, method, functools.partial(hook, getattr(context, method)))
        )

    replace(undo, compat.CHOOSE_DEVICES, own.choose)
    replace(undo, compat.SET_MEMORY_GROWTH, own.set_growth)
    for method in compat.DEVICE_SETTINGS:
        replace(undo, method, own.redirect)
    # These open devices with their own configuration, in which GPU:0 would be the host's first card.
    sessions = [(tf.compat.v1.Session, "__init__"), (tf.compat.v1.InteractiveSession, "__init__")]
    undo.enter_context(patching.patched(sessions, own.open_session))
    undo.enter_context(patching.patched([compat.LIST_LOCAL_DEVICES], own.list_local_devices))

    def before_first_op(start: Callable[[], None]) -> None:
        until_first_op.close()  # TensorFlow calls this method before every op, so the hook must not stay.
        own.follow_variable()
        start()

    until_first_op = undo.enter_context(ExitStack())
    replace(until_first_op, compat.START_RUNTIME, before_first_op)


class _OwnGpu:
    def __init__(self, job: Job) -> None:
        self._job, self._given = job, job.devices
        self._gpus = tf.config.list_physical_devices("GPU")
        self._card = self._gpus[self._given.cuda_index]
        self._variable_at_start = os.environ.get(_VARIABLE)
        self._has_warned = False

    def choose(self, original: Callable, devices: Any, device_type: str | None = None) -> None:
        devices = devices if isinstance(devices, list) else [devices]
        asked = [device for device in devices if device in self._gpus]
        others = [device for device in devices if device not in self._gpus]
        original([*others, self._card] if asked else others, device_type)
        if asked and not {self._gpus[0], self._card} & set(asked):
            self._warn_of_ignored_choice()
        on_cpu = not tf.config.get_visible_devices("GPU")
        self._job.devices = Devices(None, False, self._given.threads) if on_cpu else self._given
        cpu_kernels.use_on_this_rank(on_cpu)

    def set_growth(self, original: Callable, device: Any, enable: bool) -> None:
        """Growth is already on, and stays on: NCCL needs memory on the card that TensorFlow has not taken."""
        if device not in self._gpus:
            original(device, enable)
            return
        # A script that goes on to call hvd.init() may yet choose this card.
        with suppress(RuntimeError, ValueError):
            original(device, True)

    def redirect(self, original: Callable, device: Any, *args: Any) -> Any:
        return original(self._card if device in self._gpus else device, *args)

    def open_session(
        self, original: Callable, session: Any, target: str = "", graph: Any = None, config: Any = None
    ) -> None:
        original(session, target, graph, self._on_own_card(config))

    def list_local_devices(self, original: Callable, session_config: Any = None) -> Any:
        return original(self._on_own_card(session_config))

    def _on_own_card(self, config: Any) -> Any:
        """Copy a script's `ConfigProto`, with this rank's card in place of the script's choice."""
        self.follow_variable()
        ours = compat.runtime_config()
        if not isinstance(config, type(ours)):  # TensorFlow itself refuses whatever is of another type.
            return ours if config is None else config
        config = copy.deepcopy(config)
        config.gpu_options.visible_device_list = ours.gpu_options.visible_device_list
        config.gpu_options.allow_growth = not config.gpu_options.per_process_gpu_memory_fraction
        if not ours.device_count["GPU"]:
            config.device_count["GPU"] = 0
        return config

    def follow_variable(self) -> None:
        """Act on a change to CUDA_VISIBLE_DEVICES, which CUDA itself read before the script began."""
        value = os.environ.get(_VARIABLE)
        if value is None or value == self._variable_at_start:
            return
        first = value.partition(",")[0].strip()
        if not first.isdigit() and not first.startswith(("GPU-", "MIG-")):  # CUDA stops at an invalid entry.
            # Once ops have run, the variable has no effect under `python` either.
            with suppress(RuntimeError):
                tf.config.set_visible_devices([], "GPU")
        elif first != "0":
            self._warn_of_ignored_choice()

    def _warn_of_ignored_choice(self) -> None:
        if self._job.world.is_chief and not self._has_warned:
            self._has_warned = True
            log.warning(
                "The script chooses a GPU, but each rank keeps the one that it was given. To choose the "
                "job's GPUs, set CUDA_VISIBLE_DEVICES before `hvdtrain run`."
            )
