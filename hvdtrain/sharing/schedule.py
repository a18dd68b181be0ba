"""Orders a rank's instructions into rounds.

Each round runs everything that needs no other rank, and then all the collectives that are ready, together.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from hvdtrain.sharing import collectives
from hvdtrain.sharing.collectives import Collective
from hvdtrain.sharing.graph import Emit, Node, Value
from hvdtrain.sharing.layouts import OwnShape
from hvdtrain.sharing.rank import Rank


@dataclass(eq=False)
class Slot:
    """One tensor of a rank's graph: a value in a layout."""

    value: Value | None
    layout: Any
    #: Whether it is built from known sizes wherever it is read, so that no instruction produces it.
    is_known: bool = False


@dataclass(eq=False)
class Instruction:
    action: Emit | Collective
    inputs: list[Slot]
    outputs: list[Slot]
    #: The node that it carries out. None if it only changes a layout.
    node: Node | None = None
    #: The schedules of the node's blocks.
    inner: list["Schedule"] = field(default_factory=list)

    @property
    def is_collective(self) -> bool:
        return isinstance(self.action, Collective)

    @property
    def avoids_xla(self) -> bool:
        return bool(self.node and self.node.avoids_xla)


class Schedule:
    def __init__(self, inputs: list[Slot], instructions: list[Instruction], outputs: list[Slot]) -> None:
        self.inputs, self.outputs, self.used = inputs, outputs, set(outputs)
        kept = []
        for each in reversed(instructions):
            if (each.node and each.node.has_effect) or not self.used.isdisjoint(each.outputs):
                kept.append(each)
                self.used.update(each.inputs)
        self.instructions = kept[::-1]
        self.communicates = any(map(_communicates, kept))
        #: For each round, the instructions that a rank runs alone, and the collectives that follow them.
        self.rounds: list[tuple[list[Instruction], list[Instruction]]] = []
        ready: dict[Slot | Node, int] = {}
        for each in self.instructions:
            earlier = [*each.inputs, *(each.node.after if each.node else ())]
            number = max((ready.get(key, 0) for key in earlier), default=0)
            self.rounds += [([], []) for _ in range(len(self.rounds), number + 1)]
            self.rounds[number][each.is_collective].append(each)
            ready.update(dict.fromkeys(each.outputs, number + each.is_collective))
            if each.node:
                ready[each.node] = number + each.is_collective

    def messages(self) -> list[Any]:
        """Describe the collectives, in a form that is equal on all ranks unless their steps differ."""
        return [
            [type(each.action).__name__, [slot.value and slot.value.static_shape for slot in each.inputs]]
            if each.is_collective
            else [inner.messages() for inner in each.inner]
            for each in self.instructions
            if _communicates(each)
        ]

    def emit(self, rank: Rank, inputs: Sequence[Any], *, compiles_rounds: bool = False) -> list[tf.Tensor]:
        """Build the ops. With `compiles_rounds`, XLA compiles the work between one exchange and the next."""
        run = _Run(rank, dict(zip(self.inputs, inputs, strict=False)))
        for alone, together in self.rounds:
            for part, can_compile in self._parts(alone) if compiles_rounds else [(alone, False)]:
                if can_compile:
                    run.compile(part, self._results_of(part))
                else:
                    run.emit(part)
            calls: Any = [(each.action, run.read(each.inputs)) for each in together]
            for each, results in zip(together, collectives.run_round(rank, calls), strict=True):
                run.write(each.outputs, results)
        return run.read(self.outputs)

    def _parts(self, instructions: list[Instruction]) -> list[tuple[list[Instruction], bool]]:
        """Cut a round's work into parts, each with whether XLA can compile it."""
        unfit = [index for index, each in enumerate(instructions) if each.avoids_xla or _communicates(each)]
        first, last = (unfit[0], unfit[-1] + 1) if unfit else (0, 0)
        parts = [(instructions[:first], True), (instructions[first:last], False), (instructions[last:], True)]
        return [(part, fits and not self._shares_a_list(part)) for part, fits in parts if part]

    def _results_of(self, part: list[Instruction]) -> list[Slot]:
        """Return the part's outputs that the rest of the step needs."""
        own = set(part)
        needed = {
            *self.outputs,
            *(slot for each in self.instructions if each not in own for slot in each.inputs),
        }
        return [slot for each in part for slot in each.outputs if slot in needed]

    def _shares_a_list(self, part: list[Instruction]) -> bool:
        """Whether a TensorList enters or leaves the part.

        Such a part cannot be compiled, because XLA keeps lists in a form of its own.
        """
        taken = {slot for each in part for slot in each.inputs} - {x for each in part for x in each.outputs}
        return any(slot.value and slot.value.is_list for slot in (*taken, *self._results_of(part)))


def _communicates(instruction: Instruction) -> bool:
    return instruction.is_collective or any(each.communicates for each in instruction.inner)


class _Run:
    """The tensors that have been built so far."""

    def __init__(self, rank: Rank, tensors: dict[Slot, tf.Tensor]) -> None:
        self._rank, self._tensors = rank, tensors
        #: The ops that were built for each node that another node has a control dependency on.
        self._effects: dict[Node, list[tf.Operation]] = {}

    def read(self, slots: Sequence[Slot]) -> list[tf.Tensor]:
        return [self._from_sizes(each) if each.is_known else self._tensors[each] for each in slots]

    def write(self, slots: Sequence[Slot], tensors: Sequence[tf.Tensor]) -> None:
        for slot, tensor in zip(slots, tensors, strict=True):
            self._tensors[slot] = tensor
            is_vague = tf.is_symbolic_tensor(tensor) and not tensor.shape.is_fully_defined()
            if slot.value and is_vague and not isinstance(slot.layout, OwnShape):
                tensor.set_shape(slot.value.own_shape(self._rank, slot.layout))

    def emit(self, instructions: Sequence[Instruction]) -> None:
        graph = tf.compat.v1.get_default_graph()
        for each in instructions:
            node, action = each.node, each.action
            assert callable(action)
            inputs = self.read(each.inputs)
            earlier = [
                op for other in (node.asked_after if node else ()) for op in self._effects.get(other, ())
            ]
            if not node or not (earlier or node.is_awaited or node.op.device):
                self.write(each.outputs, action(self._rank, inputs))
                continue
            count = len(graph.get_operations()) if node.is_awaited else 0
            with graph.device(node.op.device), graph.control_dependencies(earlier):
                self.write(each.outputs, action(self._rank, inputs))
            if node.is_awaited:
                self._effects[node] = graph.get_operations()[count:]

    def compile(self, instructions: Sequence[Instruction], slots: list[Slot]) -> None:
        def run() -> list[tf.Tensor]:
            inner = _Run(self._rank, dict(self._tensors))
            inner.emit(instructions)
            return inner.read(slots)

        self.write(slots, tf.function(run, jit_compile=True, autograph=False)())

    def _from_sizes(self, slot: Slot) -> tf.Tensor:
        assert slot.value and slot.value.facts.constant is not None
        entries = slot.value.facts.constant
        if isinstance(slot.layout, OwnShape):
            entries = own_entries(entries, slot.layout, self._rank.own_size)
        return self._rank.tensor_of(entries, slot.value.dtype)


def own_entries(entries: np.ndarray, layout: OwnShape, own_size: Any) -> np.ndarray:
    """Turn a whole tensor's shape into that of a rank's part. A size that cannot be worked out is None."""
    own = entries.copy()
    if own.ndim and own[layout.index] not in (0, -1):
        own[layout.index] = own_size(own[layout.index])
    return own
