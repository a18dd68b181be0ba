"""The state of a trace's stateful random ops, such as `tf.random.normal`, kept in variables.

TensorFlow keeps it inside each op's kernel. There the ranks could not skip to their own rows, and each
program that is made from the trace would begin the same numbers again.
"""

import secrets
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeAlias

import tensorflow as tf

from hvdtrain.parallel.tensorflow.ops import on_host
from hvdtrain.patches import compat
from hvdtrain.sharing.graph import STATEFUL_DRAWS, Block, Node

#: These random ops have no stateless form that gives the same values, so rank 0 runs their real kernels.
_OTHER_DRAWS = frozenset(
    "Multinomial ParameterizedTruncatedNormal RandomGamma RandomPoissonV2 RandomShuffle".split()
)
#: An op and the number of its occurrence, since a function's op occurs once for each inlined call.
_Key: TypeAlias = tuple[tf.Operation, int]


class Streams:
    def __init__(self, *, keeps_kernels: bool = False) -> None:
        """With `keeps_kernels`, all programs share one kernel for each seeded op in `_OTHER_DRAWS`."""
        #: Each op's variable, and its first state if it has a seed.
        self._streams: dict[_Key, tuple[tf.Variable, list[int] | None]] = {}
        self._seeding = compat.latest_seeding()
        #: The positions from a checkpoint, in the order in which the ops get their variables.
        self._resumed: list[list[int]] = []
        #: For each op whose kernel is kept, a function that holds that kernel.
        self._kernels: dict[_Key, Any] | None = {} if keeps_kernels else None

    def __getstate__(self) -> dict[str, Any]:
        """A worker's copy needs only the variables."""
        return vars(self) | {"_seeding": None, "_kernels": None}

    def of(self, draws: Sequence[Node], seeds: Sequence[tuple[int, int, int]]) -> dict[Node, tf.Variable]:
        """Return each draw's variable, creating it if needed.

        A variable holds Philox's key, and the lower and the upper half of its counter.
        """
        variables = {}
        for (node, key), (first, second, spare) in zip(_with_keys(draws), seeds, strict=True):
            if key not in self._streams:
                start = [first, 0, second] if first or second else None
                position = next(iter(self._resumed[len(self._streams) :]), start or [spare, 0, 0])
                variable = tf.Variable(position, dtype=tf.int64, trainable=False)
                self._streams[key] = variable, start
            variables[node] = self._streams[key][0]
        return variables

    def create(self, block: Block) -> None:
        """Make a block's variables on rank 0. They then reach the workers as the script's own do."""
        draws = draws_in(block)
        self.of(draws, list(map(seeds_of, draws)))

    def kernels_of(self, block: Block) -> dict[Node, Callable[[list[tf.Tensor]], list[tf.Tensor]]]:
        """For each op whose kernel is kept, a function that adds a call of it to a program."""
        if self._kernels is None:
            return {}
        draws = [node for node in block.all_nodes() if node.type in _OTHER_DRAWS and _is_seeded(node)]
        return {node: partial(self._call_kernel, key) for node, key in _with_keys(draws)}

    def positions(self) -> list[list[int]]:
        return [variable.numpy().tolist() for variable, _ in self._streams.values()]

    def resume(self, positions: list[list[int]]) -> None:
        self._resumed, self._seeding = positions, compat.latest_seeding()
        for (variable, _), position in zip(self._streams.values(), positions, strict=False):
            variable.assign(position)

    @property
    def were_reseeded(self) -> bool:
        """Whether `tf.random.set_seed` has been called since.

        In TensorFlow that discards the kernels, so that their numbers begin again.
        """
        return bool(self._streams) and self._seeding is not compat.latest_seeding()

    def restart(self) -> None:
        self._seeding = compat.latest_seeding()
        if self._kernels:
            self._kernels.clear()
        for variable, start in self._streams.values():
            if start:
                variable.assign(start)

    def _call_kernel(self, key: _Key, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
        """Call the kept kernel from Python. A call in the graph would be inlined, and get a new kernel."""
        op, kernels = key[0], self._kernels
        assert kernels is not None

        def draw(*given: tf.Tensor) -> list[tf.Tensor]:
            if key not in kernels:
                copy = tf.function(lambda *inputs: compat.copy_op(op, inputs), autograph=False)
                kernels[key] = copy.get_concrete_function(*map(tf.TensorSpec.from_tensor, op.inputs))
            return compat.call_flat(kernels[key], list(given))

        results = on_host(draw, inputs, [each.dtype for each in op.outputs], "draw")
        return list(map(tf.ensure_shape, results, [each.shape for each in op.outputs]))


def draws_in(block: Block) -> list[Node]:
    return [node for node in block.all_nodes() if node.type in STATEFUL_DRAWS]


def has_seeded_draws(block: Block) -> bool:
    kinds = STATEFUL_DRAWS | _OTHER_DRAWS
    return any(node.type in kinds and _is_seeded(node) for node in block.all_nodes())


def seeds_of(draw: Node) -> tuple[int, int, int]:
    """Return the op's two seeds, which are zero if it has none, and a random seed to use in that case."""
    return draw.attr("seed"), draw.attr("seed2"), secrets.randbits(62)


def _is_seeded(draw: Node) -> bool:
    return bool(draw.attr("seed") or draw.attr("seed2"))


def _with_keys(draws: Sequence[Node]) -> Iterator[tuple[Node, _Key]]:
    calls = Counter[tf.Operation]()
    for node in draws:
        yield node, (node.op, calls[node.op])
        calls[node.op] += 1
