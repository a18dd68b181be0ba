"""A rule for each op that can run on a rank's part of its tensors.

A rule must be exact: running the op on the parts must give the parts of the op's result. An op with no rule
gets replicated inputs, so a missing rule costs time and never gives a wrong number.

To add one, write a function in the file of its family, list the op with `@rule`, and add a case to
`tests/sharing/cases.py`. Most rules only label the axes, as `base.Axes` describes.
"""

from contextlib import suppress

from hvdtrain.sharing import sizes
from hvdtrain.sharing.graph import Node, NoRule
from hvdtrain.sharing.rules import (  # noqa: F401
    batch_norm,
    draws,
    elementwise,
    images,
    indexing,
    lists,
    products,
    reductions,
    shapes,
)
from hvdtrain.sharing.rules.base import RULES, Rule

#: The ops that do most of a step's arithmetic.
HEAVY = frozenset({*products.PRODUCTS, *images.CONVOLUTIONS, *images.RNNS, *images.RNN_GRADIENTS})


def rule_for(node: Node) -> Rule:
    # IndexError and ValueError mean that the op's shapes disagree. It raises its own error when it runs.
    with suppress(NoRule, IndexError, ValueError):
        return RULES.get(node.type, Rule)(node)
    return Rule(node)


def arithmetic(node: Node) -> int:
    """About how many operations the node takes on the whole batch."""
    if node.type in HEAVY:
        with suppress(NoRule):
            return (products if node.type in products.PRODUCTS else images).multiplications(node)
    # Adding the ranks' rows into a table is part of the exchange.
    if node.type in indexing.SCATTERS and not node.outputs[0].facts.has_rows:
        return 0
    values = max(
        (each.estimate() for each in (*node.inputs, *node.outputs) if each.facts.has_rows), default=0
    )
    if node.type in products.DECOMPOSITIONS and (dims := node.inputs[0].facts.dims):
        return values * min(map(sizes.estimate, dims[-2:]))
    return values
