"""The parts of a fit's identity and of its callbacks' memory that need no ranks."""

import importlib
import sys
import types

import keras
import numpy as np
import pytest

from hvdtrain.keras_client.resume.memory import Memory
from hvdtrain.keras_client.resume.place import current_place
from hvdtrain.keras_client.summaries import are_alike, of_arrays
from hvdtrain.runner.script import _is_a_search_drawing


@pytest.mark.parametrize("seed", range(3))
def test_one_edited_value_among_millions_shows_and_rounding_does_not(seed):
    random = np.random.default_rng(seed)
    values = random.normal(size=(3000, 1000)).astype("float32")
    earlier, edited = of_arrays(values), values.copy()
    edited[random.integers(3000), random.integers(1000)] += 0.1
    assert are_alike(earlier, of_arrays(np.nextafter(values, np.float32(9))), exactly=True)
    assert not are_alike(earlier, of_arrays(edited), exactly=True)
    assert not are_alike(earlier, of_arrays(values[::-1]), exactly=True)
    assert are_alike(earlier, of_arrays(random.normal(size=1000)), exactly=False)


def test_a_place_tells_the_rounds_of_loops_apart_and_nothing_else():
    def places(clock):
        found, count = [current_place() for _member in "ab"], 0
        while count < 2:
            count += 1
            _now = next(clock)
            found.append(current_place())
        return [each["loops"] for each in found]

    first = places(iter(range(2)))
    assert len(set(first)) == 4 and places(iter(range(7, 9))) == first


def test_a_library_on_the_path_keeps_its_own_state(tmp_path, monkeypatch):
    (tmp_path / "tracker-1.0.dist-info").mkdir()
    (tmp_path / "a_tracker.py").write_text("sent = []\ndef send(value):\n    sent.append(value)")
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    send, own = importlib.import_module("a_tracker").send, []
    callback = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda epoch, logs: (send(epoch), own.append(epoch))
    )
    memory = Memory([callback], list)
    callback.on_epoch_end(3, {})
    assert list(memory.capture({})["values"].values()) == [{"own": [3]}]


def test_objects_in_a_list_get_their_state_back():
    def made():
        averages = [types.SimpleNamespace(total=np.zeros(2)) for _ in range(2)]
        callback = keras.callbacks.LambdaCallback(
            on_epoch_end=lambda epoch, logs: averages[1].total.fill(epoch)
        )
        return averages, callback, Memory([callback], list)

    _, callback, memory = made()
    callback.on_epoch_end(3, {})
    saved = memory.capture(arrays := {})
    averages, _, memory = made()
    memory.restore(saved, arrays)
    assert [each.total.tolist() for each in averages] == [[0, 0], [3, 3]]


@pytest.mark.parametrize(("module", "is_a_search"), [("optuna.samplers", True), ("__main__", False)])
def test_our_seed_does_not_reach_a_searchs_sampler(module, is_a_search):
    draw = types.FunctionType((lambda: _is_a_search_drawing()).__code__, globals() | {"__name__": module})
    assert draw() == is_a_search
