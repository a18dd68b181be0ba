"""A TensorFlow or Keras that has changed a private name is refused, and only `patches` uses such names."""

import ast
import inspect
import sys
import textwrap

import keras
import pytest
import tensorflow as tf

from hvdtrain.errors import HvdtrainError
from hvdtrain.patches import probes
from tests.launch import ROOT

PROBES = probes.STEP_PROBES | probes.SCRIPT_PROBES


@pytest.fixture(autouse=True)
def _probe_anew():
    probes._passes.cache_clear()
    yield
    probes._passes.cache_clear()


def rewrite(monkeypatch, owner, method, old, new):
    """Change one method's source, as a later release might."""
    function = inspect.unwrap(getattr(owner, method))
    source = textwrap.dedent(inspect.getsource(function))
    assert old in source
    namespace = dict(vars(sys.modules[function.__module__]))
    exec(source.replace(old, new), namespace)
    monkeypatch.setattr(owner, method, namespace[method])


def test_the_installed_versions_pass():
    probes.check(PROBES)
    assert probes._passes.cache_info().currsize == len(PROBES)


@pytest.mark.parametrize(
    ("owner", "method", "old", "new", "named"),
    [
        (
            keras.layers.BatchNormalization,
            "call",
            "self._moments(inputs, mask)",
            "ops.moments(inputs, [0])",
            "_moments",
        ),
        (keras.Model, "_should_eval", "epoch + 1", "epoch", "_should_eval"),
        (keras.Optimizer, "apply_gradients", "self.apply(", "type(self).apply(self, ", "`apply`"),
    ],
)
def test_a_hook_that_keras_no_longer_calls_is_an_error(monkeypatch, owner, method, old, new, named):
    rewrite(monkeypatch, owner, method, old, new)
    with pytest.raises(HvdtrainError, match=named):
        probes.check({what: probe for what, probe in PROBES.items() if named in what})


def test_an_attribute_that_grappler_ignores_is_an_error(monkeypatch):
    original = tf.Operation._set_attr
    monkeypatch.setattr(tf.Operation, "_set_attr", lambda op, name, value: original(op, f"{name}_", value))
    with pytest.raises(HvdtrainError, match="_grappler_do_not_remove"):
        probes.check(probes.STEP_PROBES)


def test_a_name_that_is_gone_is_an_error(monkeypatch):
    monkeypatch.setattr(tf.Operation, "_add_control_input", None)
    with pytest.raises(HvdtrainError, match="_add_control_input"):
        probes.check(probes.STEP_PROBES)


def test_no_other_module_reaches_for_a_private_name():
    """Python documents some of its own, and Horovod's version is pinned."""
    allowed, found = {"_asdict", "_fields", "_replace", "_exit", "_current_frames", "_allreduce"}, []
    for path in (ROOT / "hvdtrain").rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
        own |= {
            node.attr
            for node in nodes
            if isinstance(node, ast.Attribute)
            and isinstance(node.ctx, ast.Store)
            and ast.unparse(node.value) == "self"
        }
        for node in nodes:
            if (
                isinstance(node, ast.Attribute)
                and node.attr.startswith("_")
                and node.attr not in own | allowed
            ):
                ours = ast.unparse(node.value) == "self" or (
                    node.attr.endswith("__") and node.attr != "__internal__"
                )
                found += [] if ours else [f"{path.relative_to(ROOT)}: {ast.unparse(node)}"]
    assert found and [each for each in found if not each.startswith("hvdtrain/patches/")] == []
