"""Finds the batch in a call that does not say which tensors it is, and whether it is worth splitting.

A choice here affects only speed and never a result, because the rules are right whichever tensor is split.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

import tensorflow as tf

from hvdtrain.parallel.tensorflow.devices import Devices
from hvdtrain.sharing import passes, sizes
from hvdtrain.sharing.graph import Block, Facts, Value
from hvdtrain.sharing.layouts import Split
from hvdtrain.sharing.markers import Marker
from hvdtrain.sharing.planner import Planner
from hvdtrain.sharing.rules import HEAVY, draws
from hvdtrain.sharing.summary import is_shared, work_in

Shapes: TypeAlias = tuple[tuple[int, ...], ...]

#: This many multiplications take about a millisecond, which is the least that sharing a call costs.
_LEAST_WORK, _LEAST_WORK_ON_A_GPU = 1 << 25, 1 << 32
#: Sending one value, or passing it through a light op, takes at least as long as this many multiplications.
_WORK_PER_VALUE = 16
_DRAWS = frozenset({*draws.STATELESS, *draws.STATELESS.values()})


class Survey(NamedTuple):
    """What a call does, before anything is split."""

    #: The multiplications in its products, convolutions and RNNs, by the type of op.
    work: Counter[str]
    #: The total of `work`, plus the cost in multiplications of the light ops on the inputs.
    effort: int
    #: The first dimensions of its random draws, and of its heavy ops' results. The one with the most values,
    #: or the most work, comes first.
    drawn_rows: list[int]
    worked_rows: list[int]
    #: The markers that would become an exchange of gradients.
    markers: list[Marker]
    #: Whether it takes gradients of weights from a tape.
    has_a_tape: bool


class Division(NamedTuple):
    """One way to divide a call among the ranks."""

    rows: int
    #: For each input, its number of rows divided by `rows`. 0 means that every rank gets all of it.
    multiples: tuple[int, ...]
    #: Whether its program serves this number of rows only.
    is_fixed: bool

    def applied_to(self, shapes: Shapes) -> "Division | None":
        """Return this division for inputs of other shapes, or None if they would need a new plan."""
        counts = {divmod(shape[0], k) for shape, k in zip(shapes, self.multiples, strict=True) if k and shape}
        if self.is_fixed or len(counts) != 1:
            return None
        rows, remainder = counts.pop()
        return None if remainder else self._replace(rows=rows)


def least_work(devices: Devices) -> int:
    return _LEAST_WORK if devices.gpu is None else _LEAST_WORK_ON_A_GPU


def survey(block: Block, shapes: Shapes) -> Survey:
    """Measure a block's work, given the `shapes` of its first inputs.

    This changes the block, so the caller must not use it again.
    """
    has_a_tape = any(node.marker and node.marker.only_if_read for node in block.all_nodes())
    passes.drop_idle_markers(block, waits=True)
    planner = Planner(None, in_xla=False)
    for index, value in enumerate(block.inputs):
        is_given = index < len(shapes) and value.dtype != tf.resource
        planner.assume(value, Facts(shapes[index], has_rows=True) if is_given else Facts())
    planner.plan(block)
    work, effort, drawn, worked = Counter[str](), 0, Counter[int](), Counter[int]()
    for node, amount in work_in(block):
        effort += amount if node.type in HEAVY else _WORK_PER_VALUE * amount
        if node.type in HEAVY:
            work[node.type] += amount
            worked[_first_size(node.outputs[0])] += amount
        elif node.type in _DRAWS:
            drawn[_first_size(node.outputs[0])] += node.outputs[0].estimate()
    markers = [node.marker for node in block.all_nodes() if node.marker]
    return Survey(work, effort if work else 0, _by_weight(drawn), _by_weight(worked), markers, has_a_tape)


def candidates(found: Survey, shapes: Shapes, may_vary: Sequence[bool], fewest: int) -> Iterator[Division]:
    """Yield the ways to divide a call, the likeliest first.

    `may_vary` says for each input whether the trace leaves its number of rows open.
    """
    given = Counter[int]()
    for shape in filter(None, shapes):
        given[shape[0]] += math.prod(shape)
    likely = [each for each in (*_by_weight(given)[:2], *found.drawn_rows[:2]) if each >= fewest]
    # A GAN may draw 256 rows of noise beside an epoch's last 96 images, so try their common divisor, 32.
    for rows in dict.fromkeys([*likely, math.gcd(*likely), *found.worked_rows[:2]]):
        if rows < fewest:
            continue
        multiples = tuple(shape[0] // rows if shape and not shape[0] % rows else 0 for shape in shapes)
        for chosen in dict.fromkeys([multiples, tuple(int(k == 1) for k in multiples)]):
            if any(chosen) and all(free for free, k in zip(may_vary, chosen, strict=True) if k):
                yield Division(rows, chosen, is_fixed=False)
            yield Division(rows, chosen, is_fixed=True)


def outweighs_the_sending(block: Block, inputs: int) -> bool:
    """Whether the work that a planned block divides takes longer than sending its inputs and results."""
    divided = sum(amount for node, amount in work_in(block) if node.type in HEAVY and is_shared(node))
    results = (each for each in block.outputs if isinstance(each.layout, Split))
    sent = (each for each in (*block.inputs[:inputs], *results) if each.dtype != tf.resource)
    return divided >= _WORK_PER_VALUE * sum(each.estimate() for each in sent)


def _first_size(value: Value) -> int:
    size = (value.facts.dims or (0,))[0]
    return 0 if size is None or isinstance(size, sizes.Product) else int(size)


def _by_weight(weights: Counter[int]) -> list[int]:
    return [size for size, _ in weights.most_common() if size]
