"""Chooses how one op runs, from its rule and its inputs' layouts."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

import tensorflow as tf

from hvdtrain.sharing import constants, sizes
from hvdtrain.sharing.graph import Choice, Facts, Node, NoRule, Value
from hvdtrain.sharing.layouts import AS_HELD, REPLICATED, SUM, Layout, Opaque, Partial, Split, Want
from hvdtrain.sharing.rules import HEAVY, Rule, linear, moments, rule_for
from hvdtrain.sharing.rules.draws import Draw
from hvdtrain.sharing.rules.indexing import SCATTERS
from hvdtrain.sharing.sizes import Size

#: A scatter into a table of at most this many values is always summed, however few rows the batch touches.
_SMALL_TABLE = 1 << 14
#: Summing a table costs about this many times as much for each value as gathering the scattered rows does: a
#: sum is sent both ways, and Adam needs the sum of the squares too, while a row is sent one way.
_ROWS_PER_TABLE_ROW = 4


@dataclass
class OpPlanner:
    #: The batch's number of rows. With None, nothing is split.
    rows: Size | None
    #: Whether XLA will compile the nodes.
    in_xla: bool
    #: Split nothing that could not be gathered again: lists, texts, scratch memory, or anything within XLA.
    is_cautious: bool = False
    #: Whether to wait for the whole batch's statistics. If not, a rank estimates them from its own rows.
    waits: bool = True
    #: Whether no input is split, so that the rows may come from any table that the step holds.
    finds_rows: bool = False
    #: For each value, how many round trips must come before it in its block.
    _rounds: Counter[Value] = field(default_factory=Counter)

    def _round_of(self, node: Node) -> int:
        numbers = [0]
        for value, want in node.reads():
            is_sent = value.layout not in (want, REPLICATED) and want != AS_HELD
            is_sent |= bool(node.choice.statistics) and isinstance(want, Split)
            # An op that reads only a tensor's shape does not have to wait for the tensor's values.
            numbers.append(0 if want == AS_HELD else self._rounds[value] + is_sent)
        return max(numbers)

    def assume(self, value: Value, facts: Facts) -> None:
        """Give a value these facts, together with what TensorFlow knows of its shape."""
        dims, static = facts.dims, value.static_shape
        if value.is_list or value.dtype == tf.resource:
            value.facts = facts
            return
        if static is not None and (dims is None or len(dims) != len(static)):
            dims = static
        elif static is not None and dims is not None:
            pairs = list(zip(dims, static, strict=True))
            dims = tuple(a if b is None or sizes.counts_rows(a) else b for a, b in pairs)
        if dims is not None and None in dims:
            dims = tuple(sizes.symbol() if each is None else each for each in dims)
        value.facts = facts._replace(dims=dims)

    def fits(self, facts: Facts, layout: Want) -> bool:
        """Whether the axis that a layout splits is known to be a multiple of the rows times the blocks."""
        if not isinstance(layout, Split) or facts.is_empty:
            return True
        if facts.dims is None or layout.axis >= len(facts.dims):
            return False
        return sizes.divide(facts.dims[layout.axis], sizes.multiply(self.rows, layout.blocks)) not in (
            None,
            0,
        )

    def _split_if_wanted(self, node: Node, wanted: list[set[Want]]) -> None:
        index = next((index for index, each in enumerate(wanted) if each), 0)
        split = next(iter(wanted[index]), None) if wanted else None
        # A list that already has elements cannot be cut, so an op that reads one stays replicated.
        reads_a_list = any(each.is_list for each in node.inputs) and not node.outputs[index].is_list
        if not isinstance(split, Split) or reads_a_list or node.marker:
            return
        rule = rule_for(node)
        if isinstance(rule, Draw) and self.in_xla:  # XLA's values depend on the draw's length.
            return
        with suppress(NoRule):
            choice = rule.split_output(index, split)
            if (
                choice
                and all(wants <= {layout} for wants, layout in zip(wanted, choice.outputs, strict=True))
                and all(self.fits(v.facts, want) for v, want in zip(node.inputs, choice.inputs, strict=True))
                and self._is_possible(node, choice)
            ):
                _adopt(node, choice)

    def _plan_marker(self, node: Node) -> None:
        """Every gradient passes through the exchange once, even one that all the ranks have computed."""
        gradients = [each for each in node.inputs if each.dtype != tf.resource]
        is_done = [
            each.layout == REPLICATED and each.facts.is_summed and not each.facts.has_rows
            for each in gradients
        ]
        if node.marker and node.marker.update:
            is_done = [all(is_done)] * len(gradients)
        wants: list[Want] = [REPLICATED if each else SUM for each in is_done]
        wants += [REPLICATED] * (len(node.inputs) - len(wants))
        node.choice = Choice(wants, [REPLICATED] * len(node.outputs))
        for given, result in zip(node.inputs, node.outputs, strict=False):
            self.assume(result, Facts(given.facts.dims, is_summed=True))

    def _plan_op(self, node: Node) -> None:
        rule, inferred = rule_for(node), []
        with suppress(NoRule):
            inferred = list(rule.infer())
        has_rows = any(each.facts.has_rows for each in node.inputs)
        has_rows |= self.finds_rows and node.type == "Const" and len(node.outputs[0].static_shape or ()) > 1
        is_summed = any(each.facts.is_summed for each in node.inputs)
        for index, value in enumerate(node.outputs):
            facts = (inferred[index] if index < len(inferred) else None) or Facts()
            self.assume(value, facts._replace(layout=REPLICATED, has_rows=has_rows, is_summed=is_summed))
        for value, constant in zip(node.outputs, constants.fold(node), strict=True):
            if constant is not None:
                value.facts = value.facts._replace(constant=constant)
        _adopt(node, self._choose(node, rule))
        for value in node.outputs:
            if isinstance(rule, Draw):
                value.facts = value.facts._replace(has_rows=self.fits(value.facts, Split(0)))
            elif has_rows and not self._keeps_rows(node, value):
                value.facts = value.facts._replace(has_rows=False)
        if is_summed and node.has_effect and node.inputs[0].dtype == tf.resource:
            node.inputs[0].facts = node.inputs[0].facts._replace(is_summed=True)

    def _keeps_rows(self, node: Node, value: Value) -> bool:
        """Whether a result that is computed from rows still has values for each example.

        A shape or a statistic does not.
        """
        if isinstance(value.layout, Partial):
            is_scattered = node.type in SCATTERS and self.fits(value.facts, Split(0))
            return is_scattered or any(map(sizes.counts_rows, value.facts.dims or ()))
        if node.type in SCATTERS:
            return any(map(sizes.counts_rows, value.facts.dims or ()))
        is_statistic = value.layout == REPLICATED and any(isinstance(x, Split) for x in node.choice.inputs)
        return not is_statistic and AS_HELD not in node.choice.inputs

    def _choose(self, node: Node, rule: Rule) -> Choice:
        if node.accumulates:
            return Choice([REPLICATED, SUM if node.inputs[1].layout == SUM else REPLICATED], [])
        options = []
        for index, split in self._splits_to_try(node):
            with suppress(NoRule):
                choice = rule.split_input(index, split)
                if choice and self._is_possible(node, choice) and not _sums_a_large_table(node, choice):
                    options.append(choice)
        if options:
            best = min(options, key=lambda choice: _values_moved(node, choice))
            return moments.without_waiting(node, best) if self.waits and not node.is_local else best
        return linear.pass_terms_through(node, [self._rounds[each] for each in node.inputs]) or rule.whole()

    def _splits_to_try(self, node: Node) -> Iterator[tuple[int, Split]]:
        given = {i: each.layout for i, each in enumerate(node.inputs) if isinstance(each.layout, Split)}
        yield from given.items()
        if given or node.type not in HEAVY or self.rows is None:
            return
        # Cutting a replicated tensor is free, so a heavy op after a gather is split again.
        for index, value in enumerate(node.inputs):
            dims = value.facts.dims if value.facts.has_rows else None
            axes = [axis for axis, size in enumerate(dims or ()) if sizes.counts_rows(size)] or [0]
            if dims and self.fits(value.facts, Split(axes[0])):
                yield index, Split(axes[0])
                return

    def _is_possible(self, node: Node, choice: Choice) -> bool:
        for value, want in zip(node.inputs, choice.inputs, strict=True):
            # The op requires this axis to match the split one, so it can be cut even if its size is unknown.
            is_implied = isinstance(want, Split) and want.blocks == 1 and value.facts.dims is not None
            if not (self.fits(value.facts, want) or (is_implied and not value.is_list)):
                return False
        for value, layout in zip(node.outputs, choice.outputs, strict=True):
            if self.is_cautious and not _can_be_gathered(value, layout):
                return False
            if not self.fits(value.facts, layout):
                return False
        return True


def _adopt(node: Node, choice: Choice) -> None:
    node.choice = choice
    for value, layout in zip(node.outputs, choice.outputs, strict=True):
        if layout != value.layout:
            value.facts = value.facts._replace(layout=layout)


def _can_be_gathered(value: Value, layout: Layout) -> bool:
    is_numeric = value.dtype.is_numeric or value.dtype.is_bool
    return layout == REPLICATED or (is_numeric and not isinstance(layout, Opaque))


def _values_moved(node: Node, choice: Choice) -> int:
    """Count the values of the inputs that are sent before the op, and of the outputs summed after it."""
    inputs = zip(node.inputs, choice.inputs, strict=True)
    outputs = zip(node.outputs, choice.outputs, strict=True)
    moved = [value for value, want in inputs if value.layout not in (want, REPLICATED)]
    moved += [value for value, layout in outputs if isinstance(layout, Partial)]
    return sum(each.estimate() for each in moved)


def _sums_a_large_table(node: Node, choice: Choice) -> bool:
    if node.type not in SCATTERS or not isinstance(choice.outputs[0], Partial):
        return False
    table, rows = node.outputs[0].estimate(), max(each.estimate() for each in node.inputs)
    return table > max(_SMALL_TABLE, rows // _ROWS_PER_TABLE_ROW)
