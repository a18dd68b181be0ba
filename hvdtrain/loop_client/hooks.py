"""Notices when the script traces a `tf.function` of its own, and when it calls one."""

import inspect
import os
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import tensorflow as tf

from hvdtrain.errors import HvdtrainError
from hvdtrain.job import Job
from hvdtrain.keras_client.state import is_any_stepping
from hvdtrain.loop_client.drivers import Driver
from hvdtrain.loop_client.pieces import is_heavy, reads_data
from hvdtrain.loop_client.reports import Reports
from hvdtrain.loop_client.steps import Loop, Step
from hvdtrain.loop_client.tracing import Tracing
from hvdtrain.patches import compat, function_internals
from hvdtrain.patches.function_internals import hooked
from hvdtrain.sharing.markers import markers_in

#: The attribute in which a script's concrete function holds its runner, so that both are collected together.
_RUNNER = "hvdtrain_runner"
_TENSORFLOW, _OURS = (
    str(folder) + os.sep for folder in (Path(tf.__file__).parent, Path(__file__).parents[1])
)
#: A trace that one of these files asks for belongs to an input pipeline or to Keras's loops, not the script.
_NOT_THE_SCRIPT = (
    "tensorflow/python/data/",
    "keras/src/backend/tensorflow/trainer.py",
    "keras/src/engine/training.py",
    "keras/src/engine/base_preprocessing_layer.py",
)


def share_own_loops(undo: ExitStack, job: Job) -> None:
    """Install the hooks on rank 0, until `undo` is closed. `watch_writes` must have been called first."""
    hooks = _Hooks(job)
    undo.enter_context(hooked(function_internals.NEW_TRACE, hooks.trace))
    undo.enter_context(hooked(compat.FUNCTION_CALL, hooks.call))
    undo.enter_context(hooked((tf.GradientTape, "gradient"), hooks.gradient))


class _Hooks:
    def __init__(self, job: Job) -> None:
        assert job.script
        self._job, self._options = job, job.script.options
        self._tracing = Tracing(job, self._options)
        self._reports = Reports(job, self._options, self._tracing)
        self._is_running = self._has_seen_an_eager_loop = False

    def trace(self, original: Callable, *args: Any, **kwargs: Any) -> Any:
        if not self._is_in_script_code() or function_internals.is_exporting():
            return original(*args, **kwargs)
        if self._tracing.is_under_way:  # The script may later call an inner function by itself.
            function = original(*args, **kwargs)
        elif tf.executing_eagerly() and _is_traced_for_the_script():
            with self._tracing.marking():
                function = original(*args, **kwargs)
        else:
            return original(*args, **kwargs)
        if function.graph.name not in function_internals.INITIALIZERS:
            vars(function)[_RUNNER] = self._first_call
        return function

    def call(self, original: Callable, function: Any, tensor_inputs: Any, captured_inputs: Any) -> Any:
        runner = vars(function).get(_RUNNER)
        if runner is None or (isinstance(runner, Step) and runner.is_known_to_be_small(tensor_inputs)):
            return original(function, tensor_inputs, captured_inputs)
        # Under a tape, TensorFlow must keep what the gradient will need.
        is_recorded = compat.is_taped() or self._tracing.is_under_way or not tf.executing_eagerly()
        if is_recorded or not self._is_in_script_code():
            return original(function, tensor_inputs, captured_inputs)
        given = (each.handle if isinstance(each, tf.Variable) else each for each in tensor_inputs)
        self._is_running = True
        try:
            plain = partial(original, function, tensor_inputs, captured_inputs)
            return runner(function, [*given, *captured_inputs], plain)
        finally:
            self._is_running = False

    def gradient(
        self, original: Callable, tape: Any, target: Any, sources: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if not self._has_seen_an_eager_loop and tf.executing_eagerly() and self._is_in_script_code():
            weights = map(compat.unwrapped, tf.nest.flatten(sources))
            if any(isinstance(each, tf.Variable) for each in weights) and not self._job.fits:
                self._has_seen_an_eager_loop = True
                self._reports.eager_loop()
        return original(tape, target, sources, *args, **kwargs)

    def _is_in_script_code(self) -> bool:
        """Whether this is the script's main thread, with no step of ours under way."""
        job = self._job
        if self._is_running or threading.current_thread() is not threading.main_thread():
            return False
        is_free = os.getpid() == job.pid and not (job.workers and job.workers.is_calling)
        return is_free and not is_any_stepping()

    def _first_call(self, function: Any, tensors: list[tf.Tensor], plain: Callable[[], Any]) -> Any:
        """Choose the runner for this call and later ones. With None, TensorFlow runs them unchanged."""
        runner = None
        if markers_in(function.graph) or is_heavy(function.graph.get_operations()):
            loop = Loop(self._job, self._tracing, self._reports, function)
            try:
                runner = self._runner_for(loop, function, tensors)
            except HvdtrainError:
                raise
            except Exception as error:  # For example, a graph from TensorFlow 1 may have cycles.
                self._reports.unreadable(loop.report, error)
        vars(function)[_RUNNER] = runner
        return runner(function, tensors, plain) if runner else plain()

    def _runner_for(self, loop: Loop, function: Any, tensors: list[tf.Tensor]) -> Step | Driver | None:
        captured = set(map(id, function.graph.external_captures))
        first = len(tensors) - len(function.captured_inputs)
        is_constant = [place >= first and id(each) in captured for place, each in enumerate(tensors)]
        runner: Step | Driver
        if reads_data(function.graph):
            runner = Driver(loop, function, is_constant)
        else:
            runner = Step(loop, function, tensors, is_constant, restarts=False)
        return None if runner.is_negligible else runner


def _is_traced_for_the_script() -> bool:
    """Whether the code that has asked TensorFlow for this trace is neither Keras's loop nor ours."""
    frame: Any = inspect.currentframe()
    while not frame.f_code.co_filename.startswith(_TENSORFLOW):  # These are the hook's own frames.
        frame = frame.f_back
    while frame:
        file = frame.f_code.co_filename
        if file.startswith(_OURS) or any(each in file for each in _NOT_THE_SCRIPT):
            return False
        if not file.startswith(_TENSORFLOW):
            break
        frame = frame.f_back
    return True
