"""How much of a step's arithmetic a plan divides among the ranks, and why it cannot divide the rest."""

import sysconfig
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import tensorflow as tf

from hvdtrain.sharing.graph import Block, Node
from hvdtrain.sharing.layouts import REPLICATED, Split
from hvdtrain.sharing.rules import arithmetic
from hvdtrain.workers.script_code import name_line

#: Prefixes of the ops that only describe or reinterpret memory, and so count as no work.
_FREE = ("Shape", "Size", "Rank", "Reshape", "ExpandDims", "Squeeze", "TensorList", "Optional", "EnsureShape")
#: An op that does less than this share of the work is not worth naming.
_NOTICEABLE = 0.001
_LIBRARIES = (
    str(Path(tf.__file__).parents[1]),
    str(Path(__file__).parents[1]),
    *map(sysconfig.get_path, ("stdlib", "purelib")),
    "<",
)


class Summary(NamedTuple):
    #: The share of the arithmetic that is divided, from 0 to 1. Elementwise work on weights is not counted.
    work: float
    round_trips: int
    #: The types of the ops that every rank runs in full, with the one that does most first.
    unshared_ops: list[str]
    #: The op that forced the largest of those to be unshared, and the line of the script that made it.
    cause: str


def summarize(block: Block, round_trips: int) -> Summary:
    work = dict(work_in(block))
    unshared = {node: amount for node, amount in work.items() if amount and not is_shared(node)}
    total, by_type = max(sum(work.values()), 1), Counter[str]()
    for node, amount in unshared.items():
        by_type[node.type] += amount
    names = [name for name, amount in by_type.most_common() if amount >= _NOTICEABLE * total]
    cause = _describe(_first_cause(max(unshared, key=unshared.__getitem__))) if unshared else ""
    return Summary(round(1 - sum(unshared.values()) / total, 4), round_trips, names, cause)


def work_in(block: Block, repeats: int = 1) -> Iterator[tuple[Node, int]]:
    """Each node of a block that has been planned, with about how many operations it takes."""
    for node in block.nodes:
        for inner in () if node.is_assertion else node.blocks:
            yield from work_in(inner, repeats * node.repeats)
        if not (node.blocks or node.marker or node.type.startswith(_FREE)):
            yield node, repeats * arithmetic(node)


def is_shared(node: Node) -> bool:
    return any(isinstance(each, Split) for each in (*node.choice.inputs, *node.choice.outputs))


def _first_cause(node: Node) -> Node:
    """Follow an unshared op's rows back to the op that needed them whole."""
    earliest = node
    while not any(each.layout != REPLICATED for each in earliest.inputs):
        sources = [each for each in earliest.inputs if each.facts.has_rows]
        if not sources or not (producer := max(sources, key=lambda each: each.estimate()).producer):
            return node
        earliest = producer
    return earliest


def _describe(node: Node) -> str:
    own = [frame for frame in node.op.traceback or () if not frame.filename.startswith(_LIBRARIES)]
    place = f", at {name_line(own[-1].filename, own[-1].lineno)}" if own else ""
    return f"{node.type} ({node.op.name}{place})"
