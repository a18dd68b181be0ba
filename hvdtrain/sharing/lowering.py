"""Turns planned nodes into one rank's instructions, with a cut, a sum or a gather wherever layouts differ."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from hvdtrain.patches import compat
from hvdtrain.sharing import control_flow, sizes
from hvdtrain.sharing.collectives import FromChief, Gather, Gradients, Reduce
from hvdtrain.sharing.graph import Block, Emit, Node, Value
from hvdtrain.sharing.layouts import (
    AS_HELD,
    REPLICATED,
    SUM,
    CannotConvert,
    Opaque,
    OwnShape,
    Partial,
    Split,
    Want,
)
from hvdtrain.sharing.rank import Rank
from hvdtrain.sharing.rules import HEAVY
from hvdtrain.sharing.rules.draws import STATELESS
from hvdtrain.sharing.schedule import Instruction, Schedule, Slot, own_entries
from hvdtrain.sharing.sizes import Product, Size, Symbol

#: A tensor that is at most this many light ops from the inputs is recomputed from the whole batch instead of
#: being gathered.
_MOST_RECOMPUTED = 32
#: Prefixes of the stateful ops that have the same effect and results on every rank, so that all can run them.
_REPEATABLE = ("Assign", "Resource", "LookupTable", "Mutable", "Rng", "Stateful", "Assert")


@dataclass(frozen=True)
class Settings:
    """What is the same for all the blocks of a step."""

    rows: Size
    #: The sizes that a rank can read from its inputs.
    symbols: Collection[Symbol]
    #: Whether the step waits for the whole batch's statistics. If not, a rank estimates them from its own
    #: rows.
    waits: bool
    #: Whether each rank has a batch of its own, so that what it stores or returns must be averaged.
    averages: bool
    #: The variables that must stay equal on all ranks, even under `averages`.
    kept_equal: Collection[Value]
    #: Whether the engine's collectives can run within XLA.
    compiles_collectives: bool
    #: Whether only rank 0 runs the script, and so has its files and its Python functions.
    has_workers: bool
    #: Whether rank 0 runs the step by itself.
    is_unshared: bool


def op_for_rank_0_alone(block: Block, *, averages: bool) -> str | None:
    """Name an op that a worker cannot run, and whose results rank 0 cannot send to it, if there is one."""
    for node in block.all_nodes():
        if node.blocks or node.marker:
            continue
        types = {each.dtype for each in node.outputs}
        needs_the_script = "PyFunc" in node.type or (
            node.has_effect and not node.type.startswith(_REPEATABLE)
        )
        if tf.resource in types or compat.calls_a_function(node.op):
            return node.type
        if needs_the_script and (
            tf.variant in types or (averages and types and node.type != "CheckNumerics")
        ):
            return node.type
    return None


def lower(
    block: Block,
    outputs: Sequence[Want],
    settings: Settings,
    whole_inputs: Mapping[Value, Slot] | None = None,
) -> Schedule:
    """Turn a planned block into a schedule whose results have the layouts in `outputs`.

    `whole_inputs` has the split inputs that the caller can also pass whole, after the block's own inputs. It
    is None for the block of a loop or a branch.
    """
    lowering = _Lowering(block, settings, whole_inputs or {})
    inputs = [lowering.held[each] for each in block.inputs] + list((whole_inputs or {}).values())
    for node in block.nodes:
        lowering.add(node)
    is_step = whole_inputs is not None
    results = [lowering.result(*each, is_step) for each in zip(block.outputs, outputs, strict=True)]
    return Schedule(inputs, lowering.instructions, results)


class _Lowering:
    def __init__(self, block: Block, settings: Settings, whole_inputs: Mapping[Value, Slot]) -> None:
        self._settings = settings
        self.instructions: list[Instruction] = []
        #: Each value in the layout that its node gives it.
        self.held = {each: Slot(each, each.layout) for each in block.inputs}
        self._converted: dict[tuple[Value, Want, bool], Slot] = {
            (value, REPLICATED, False): slot for value, slot in whole_inputs.items()
        }
        #: For each split value that can be recomputed from whole inputs, the longest chain of ops to it.
        self._distance = dict.fromkeys(whole_inputs, 0)
        #: The values that depend on other ranks' rows. Their sums cannot be estimated from one rank's term.
        self._mixed: set[Value] = set()

    def add(self, node: Node) -> None:
        choice = node.choice
        inputs = [self.slot(*each, node.is_local) for each in node.reads()]
        outputs = [Slot(*each) for each in zip(node.outputs, choice.outputs, strict=True)]
        self.held.update(zip(node.outputs, outputs, strict=True))
        if any(map(self._mixes_rows, node.reads())):
            self._mixed.update(node.outputs)
        if node.marker:
            self._add_marker(node, inputs, outputs)
        elif node.blocks:
            self._add_control_flow(node, inputs, outputs)
        elif node.has_effect or (self._settings.has_workers and "PyFunc" in node.type):
            self._add_effect(node, inputs, outputs)
        else:
            if choice.statistics:
                parts = [each for each in inputs if isinstance(each.layout, Split)]
                term = self._new(choice.statistics, parts, Slot(None, SUM))
                inputs = [*inputs, self._new(Reduce("Sum"), [term], Slot(None, REPLICATED))]
            self.instructions.append(Instruction(choice.emit or partial(_copy, node), inputs, outputs, node))
            self._note_distance(node)

    def result(self, value: Value, want: Want, is_step: bool) -> Slot:
        is_local = bool(value.producer and value.producer.is_local and is_step)
        slot = self.slot(value, want, is_local)
        is_averaged = is_step and value.facts.dims == () and not is_local
        return self._averaged(value, slot) if is_averaged else slot

    def slot(self, value: Value, want: Want, is_local: bool = False) -> Slot:
        """Return the value in the wanted layout.

        With `is_local`, a sum is estimated from this rank's term.
        """
        if (isinstance(want, OwnShape) or want == REPLICATED) and self._is_known(value, want):
            return Slot(value, want, is_known=True)
        if want in (AS_HELD, value.layout):
            return self.held[value]
        estimates = isinstance(value.layout, Partial) and (is_local or self._can_estimate(value))
        if (key := (value, want, estimates)) not in self._converted:
            self._converted[key] = self._convert(value, want, estimates)
        return self._converted[key]

    def _mixes_rows(self, read: tuple[Value, Want]) -> bool:
        value, want = read
        is_gathered = isinstance(value.layout, Split) and want not in (value.layout, AS_HELD)
        return is_gathered or (value in self._mixed and want != AS_HELD)

    def _can_estimate(self, value: Value) -> bool:
        """Whether this is a statistic that may be estimated from this rank's rows."""
        is_asked_for = self._settings.waits or (value.producer and value.producer.needs_whole_batch)
        return not (is_asked_for or value.facts.has_rows or value in self._mixed)

    def _is_known(self, value: Value, want: Want) -> bool:
        entries, rows = value.facts.constant, self._settings.rows
        if type(entries) is not np.ndarray or value.is_list:
            return False
        if isinstance(want, OwnShape):
            entries = own_entries(entries, want, lambda size: sizes.divide(size, rows))
        symbols = self._settings.symbols
        return all(
            isinstance(each, int) or (isinstance(each, Product) and all(x in symbols for x in each.symbols))
            for each in entries.flat
        )

    def _convert(self, value: Value, want: Want, estimates: bool) -> Slot:
        layout, result = value.layout, Slot(value, want)
        if value.facts.is_empty and isinstance(want, Opaque):
            return self.held[value]
        if value.is_list or isinstance(layout, Opaque) or isinstance(want, Opaque):
            raise CannotConvert
        if want != REPLICATED:
            return self._new(self._from_whole(value, want), [self.slot(value, REPLICATED, estimates)], result)
        if isinstance(layout, Partial) and not estimates:
            return self._new(Reduce(layout.operation), [self.held[value]], result)
        if isinstance(layout, Partial):
            return self._new(_estimate, [self.held[value]], result) if layout == SUM else self.held[value]
        if value in self._distance and (node := value.producer):
            outputs = [Slot(each, REPLICATED) for each in node.outputs]
            inputs = [self.slot(each, REPLICATED) for each in node.inputs]
            self.instructions.append(Instruction(partial(_copy, node), inputs, outputs))
            self._converted.update({(slot.value, REPLICATED, False): slot for slot in outputs if slot.value})
            return outputs[node.outputs.index(value)]
        if not (value.dtype.is_numeric or value.dtype.is_bool):
            raise CannotConvert
        assert isinstance(layout, Split)
        return self._new(Gather(layout, value.rank), [self.held[value]], result)

    def _from_whole(self, value: Value, want: Want) -> Emit:
        if isinstance(want, OwnShape):
            return lambda rank, given: [rank.own_shape(given[0], want.index)]
        if isinstance(want, Split):
            is_doubtful = sizes.divide(value.dims[want.axis], self._settings.rows) is None
            return lambda rank, given: [rank.cut(given[0], want, value.rank, may_be_one=is_doubtful)]
        return _term

    def _note_distance(self, node: Node) -> None:
        split = [each for each in node.inputs if each.layout != REPLICATED]
        is_light = node.type not in HEAVY and node.type not in STATELESS and not node.choice.statistics
        # A variable or a table may have changed by the time that the op would run again.
        reads_state = any(each.dtype == tf.resource for each in node.inputs)
        if not (split and is_light and not reads_state and all(each in self._distance for each in split)):
            return
        if (distance := 1 + max(map(self._distance.__getitem__, split))) <= _MOST_RECOMPUTED:
            self._distance.update({x: distance for x in node.outputs if isinstance(x.layout, Split)})

    def _add_marker(self, node: Node, inputs: list[Slot], outputs: list[Slot]) -> None:
        assert node.marker
        places = tuple(index for index, want in enumerate(node.choice.inputs) if want == SUM)
        action = Gradients(node.marker, places, sum(each.dtype != tf.resource for each in node.inputs))
        if node.marker.update:
            self.instructions.append(Instruction(action, inputs, [], node))
            return
        self.held.update(zip(node.outputs, inputs, strict=True))
        sums = [outputs[place] for place in places]
        self.instructions.append(Instruction(action, [inputs[place] for place in places], sums, node))
        for place, total in zip(places, sums, strict=True):
            source = node.inputs[place].producer
            if source and source.type == "Cast" and source.inputs[0].dtype == tf.float16:
                total = self._new(_overflowing_as_float16, [total], Slot(total.value, REPLICATED))
            self.held[node.outputs[place]] = total

    def _add_control_flow(self, node: Node, inputs: list[Slot], outputs: list[Slot]) -> None:
        inner = [lower(block, wants, self._settings) for block, wants in control_flow.wanted_outputs(node)]
        if node.type.endswith("Call") and inner[0].communicates and not self._settings.compiles_collectives:
            raise CannotConvert
        self.instructions.append(
            Instruction(partial(control_flow.emit, node, inner), inputs, outputs, node, inner)
        )

    def _add_effect(self, node: Node, inputs: list[Slot], outputs: list[Slot]) -> None:
        action: Emit = node.choice.emit or partial(_copy, node)
        if node.type != node.op.type:
            action = _add_to_variable
        if node.accumulates and self._settings.averages:
            inputs[1] = self._new(_zero_if_no_rows, inputs[1:], Slot(None, SUM))
            if self._settings.waits:
                inputs[1] = self._new(Reduce("Sum"), inputs[1:], Slot(None, REPLICATED))
        elif node.type.startswith("Assign") and node.inputs[0] in self._settings.kept_equal:
            inputs[1] = self._averaged(node.inputs[1], inputs[1])
        if node.accumulates and inputs[1].layout == SUM:
            inputs[1] = self._new(_times_the_ranks, inputs[1:], Slot(None, REPLICATED))
        is_repeatable = node.type.startswith(_REPEATABLE)
        prints = node.type == "PrintV2" or "Summary" in node.type
        if not node.outputs and (prints or (self._settings.has_workers and not is_repeatable)):
            action = partial(_on_the_chief, action)
        # A stateful op that has a rule, such as CheckNumerics, gives split results, which need no broadcast.
        has_values = outputs and all(
            each.dtype not in (tf.resource, tf.variant) and each.layout == REPLICATED for each in node.outputs
        )
        if has_values and not (is_repeatable or self._settings.averages or self._settings.is_unshared):
            if self._settings.has_workers:
                action = partial(_on_the_chief_with_results, node, action)
            own = [Slot(each, REPLICATED) for each in node.outputs]
            self.instructions.append(Instruction(action, inputs, own, node))
            self.instructions.append(Instruction(FromChief(), own, outputs))
        else:
            self.instructions.append(Instruction(action, inputs, outputs, node))

    def _averaged(self, value: Value, slot: Slot) -> Slot:
        """Average a value over the ranks if each has a batch of its own. Otherwise it is equal already."""
        settings = self._settings
        if not (settings.averages and settings.waits and value.facts.has_rows and value.dtype.is_floating):
            return slot
        return self._new(Reduce("Sum"), [self._new(_term, [slot], Slot(value, SUM))], Slot(value, REPLICATED))

    def _new(self, action: Any, inputs: list[Slot], output: Slot) -> Slot:
        self.instructions.append(Instruction(action, inputs, [output]))
        return output


def _copy(node: Node, rank: Rank, inputs: list[tf.Tensor]) -> Sequence[tf.Tensor]:
    if node.has_effect and node in rank.streams and not compat.in_xla():
        return rank.streams[node](inputs)
    # The prefix matches the ops that turn a seed into a key, and the random ops that have no rule.
    is_random = node.type.startswith("Stateless")
    return rank.draw(node.copy, inputs) if is_random else node.copy(inputs)


def _term(rank: Rank, inputs: list[tf.Tensor]) -> Sequence[tf.Tensor]:
    return [rank.term_of(inputs[0])]


def _estimate(rank: Rank, inputs: list[tf.Tensor]) -> Sequence[tf.Tensor]:
    return [rank.estimate_of(inputs[0])]


def _times_the_ranks(rank: Rank, inputs: list[tf.Tensor]) -> Sequence[tf.Tensor]:
    """Scale a term up, because the copies of a locally accumulated variable are later averaged."""
    return [inputs[0] * rank.size]


def _zero_if_no_rows(rank: Rank, inputs: list[tf.Tensor]) -> Sequence[tf.Tensor]:
    """Zero the term of a rank whose own data have ended, and which steps on a placeholder batch."""
    return [inputs[0] * tf.cast(rank.length > 0, inputs[0].dtype)]


def _add_to_variable(rank: Rank, inputs: list[tf.Tensor]) -> Sequence[tf.Tensor]:
    """Emit an assignment that `passes.py` has rewritten as an addition.

    `AssignAddVariableOp` will not do, because the change may be a scalar that must be broadcast.
    """
    variable, change = inputs
    current = tf.raw_ops.ReadVariableOp(resource=variable, dtype=change.dtype)
    tf.raw_ops.AssignVariableOp(resource=variable, value=current + change)
    return []


def _on_the_chief(action: Emit, rank: Rank, inputs: list[tf.Tensor]) -> Sequence[tf.Tensor]:
    return [] if rank.index else action(rank, inputs)


def _on_the_chief_with_results(
    node: Node, action: Emit, rank: Rank, inputs: list[tf.Tensor]
) -> Sequence[tf.Tensor]:
    """Run the op on rank 0 only. A worker has zeros until rank 0's results arrive.

    The static shapes are then reset, because they must be the same on all ranks.
    """
    shapes = [each.own_shape(rank, REPLICATED) for each in node.outputs]
    if rank.index:
        sides = ([size or 0 for size in shape or ()] for shape in shapes)
        results: Sequence[tf.Tensor] = list(map(tf.zeros, sides, [each.dtype for each in node.outputs]))
    else:
        results = action(rank, inputs)
    return list(map(tf.compat.v1.placeholder_with_default, results, shapes))


def _overflowing_as_float16(rank: Rank, inputs: list[tf.Tensor]) -> Sequence[tf.Tensor]:
    """Turn a sum that is too large for float16 into infinity.

    One machine adds a layer's rows in float16, so it would overflow here and skip the step.
    """
    return [tf.where(tf.abs(inputs[0]) > tf.float16.max, np.inf, inputs[0])]
