"""Chooses how each node runs, and so the layout of every tensor. It makes no ops.

One pass goes forward from the batch, whose rows are split. A second goes backward, and splits the ops that
only make a whole tensor for others to cut, such as a dropout mask or a broadcast gradient.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

import tensorflow as tf

from hvdtrain.sharing import control_flow, sizes
from hvdtrain.sharing.graph import BRANCHES, CALLS, LOOPS, Block, Choice, Facts, Node, Value
from hvdtrain.sharing.layouts import AS_HELD, REPLICATED, SUM, Layout, Partial, Split, Want
from hvdtrain.sharing.op_planner import OpPlanner
from hvdtrain.sharing.rules.lists import join


class Planner(OpPlanner):
    """Plans a block of nodes, and the loops and branches in it."""

    def plan(self, block: Block) -> None:
        for node in block.nodes:
            if node.type in LOOPS:
                self._plan_loop(node)
            elif node.blocks:
                self._plan_branches(node)
            elif node.marker:
                self._plan_marker(node)
            else:
                self._plan_op(node)
            number = self._round_of(node)
            for value in node.outputs:
                self._rounds[value] = number

    def split_where_wanted(self, block: Block, outputs: Sequence[Want]) -> None:
        """Run the backward pass. `outputs` are the layouts that the block's results must have."""
        wanted: dict[Value, set[Want]] = {}
        for value, want in zip(block.outputs, outputs, strict=True):
            wanted.setdefault(value, set()).add(want)
        for node in reversed(block.nodes):
            if node.blocks:
                planner = replace(self, in_xla=True) if node.type in CALLS else self
                for inner, results in control_flow.wanted_outputs(node):
                    planner.split_where_wanted(inner, results)
            elif not node.has_effect and all(each.layout == REPLICATED for each in node.outputs):
                self._split_if_wanted(node, [wanted.get(each, set()) - {AS_HELD} for each in node.outputs])
            for value, want in node.reads():
                wanted.setdefault(value, set()).add(want)

    def _plan_block(self, block: Block, inputs: Sequence[Facts]) -> list[Facts]:
        for value, facts in zip(block.inputs, inputs, strict=False):
            self.assume(value, facts)
        self.plan(block)
        return [each.facts for each in block.outputs]

    def _either(self, first: Facts, second: Facts) -> Facts:
        """Return the facts of a tensor that may be either of two, as after a branch.

        A replicated tensor takes the other's layout, which is free. If two other layouts differ, the result
        is replicated.
        """
        facts, layouts = join(first, second), {first.layout, second.layout} - {REPLICATED}
        layout: Layout = layouts.pop() if len(layouts) == 1 else REPLICATED
        if not self.fits(facts, layout) or (isinstance(layout, Partial) and layout != SUM):
            layout = REPLICATED
        return facts._replace(layout=layout)

    def _plan_branches(self, node: Node) -> None:
        """Plan a conditional. A call that XLA must compile counts as a single branch with no condition."""
        has_condition = node.type in BRANCHES
        inputs = [_summed_first(each.facts) for each in node.inputs[has_condition:]]
        inner = self if has_condition else replace(self, in_xla=True)
        if self.is_cautious and has_condition:
            inputs = _texts_whole(node.inputs[1:], inputs)
        elif self.is_cautious:
            inputs, inner = [each._replace(layout=REPLICATED) for each in inputs], replace(inner, rows=None)
        columns = zip(*(inner._plan_block(block, inputs) for block in node.blocks), strict=True)
        results = [reduce(self._either, each) for each in columns]
        for value, facts in zip(node.outputs, results, strict=True):
            self.assume(value, facts)
        wants = [*[REPLICATED] * has_condition, *(each.layout for each in inputs)]
        node.choice = Choice(wants, [each.layout for each in results])

    def _plan_loop(self, node: Node) -> None:
        """Plan the body again and again, until what is known of the loop's variables stops changing."""
        condition, body = node.blocks
        stays = [before is after for before, after in zip(body.inputs, body.outputs, strict=True)]
        state = [
            v.facts if v.layout == SUM and not stay else _summed_first(v.facts)
            for v, stay in zip(node.inputs, stays, strict=True)
        ]
        state = _texts_whole(node.inputs, state) if self.is_cautious else state
        whole: set[int] = set()
        while True:
            results = self._plan_block(body, state)
            gathered, following = _wanted_whole(body), []
            for index, (before, after) in enumerate(zip(state, results, strict=True)):
                facts = before if stays[index] else self._either(before, after)
                # An input that the loop leaves unchanged but needs whole is gathered once, before the loop.
                is_lost = body.inputs[index] in gathered if stays[index] else facts.layout == REPLICATED
                if is_lost and before.layout != REPLICATED:
                    whole.add(index)
                following.append(facts._replace(layout=REPLICATED) if index in whole else facts)
            if list(map(_comparable, following)) == list(map(_comparable, state)):
                break
            state = following
        self._plan_block(condition, state)
        for value, facts in zip(node.outputs, state, strict=True):
            self.assume(value, facts)
        layouts = [each.layout for each in state]
        node.choice = Choice(layouts, layouts)
        # A loop's second input is the most iterations that it may take, or -1.
        limit = node.inputs[1].facts.constant if len(node.inputs) > 1 else None
        node.repeats = sizes.estimate(
            None if limit is None or limit.size != 1 or limit.item() == -1 else limit.item()
        )


def _summed_first(facts: Facts) -> Facts:
    """Have a partial sum reduced before the block, where it can share a message with other sums."""
    return facts._replace(layout=REPLICATED) if isinstance(facts.layout, Partial) else facts


def _texts_whole(values: Sequence[Value], facts: Sequence[Facts]) -> list[Facts]:
    """Make a block's string inputs replicated.

    Strings cannot be gathered, and only outside a block can they be recomputed from the whole batch instead.
    """
    pairs = zip(values, facts, strict=True)
    return [each._replace(layout=REPLICATED) if value.dtype == tf.string else each for value, each in pairs]


def _wanted_whole(block: Block) -> set[Value]:
    pairs = (pair for node in block.nodes for pair in zip(node.inputs, node.choice.inputs, strict=True))
    return {v for v, want in pairs if want == REPLICATED and isinstance(v.layout, Split) and not v.is_list}


def _comparable(facts: Facts) -> tuple:
    return facts._replace(constant=None), None if facts.constant is None else facts.constant.tolist()
