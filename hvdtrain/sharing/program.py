"""One trace of a step, rewritten for this rank: read the graph, plan it, schedule it, and build the ops."""

import enum
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import tensorflow as tf

from hvdtrain.cluster.world import agreed
from hvdtrain.errors import HvdtrainError
from hvdtrain.job import Job
from hvdtrain.parallel.tensorflow import xla
from hvdtrain.patches import compat
from hvdtrain.sharing import passes, sizes
from hvdtrain.sharing.graph import Block, Facts, Value, read_graph
from hvdtrain.sharing.layouts import AS_HELD, REPLICATED, CannotConvert, Split, Want
from hvdtrain.sharing.lowering import Settings, lower
from hvdtrain.sharing.planner import Planner
from hvdtrain.sharing.rank import Rank
from hvdtrain.sharing.rounding import round_alike
from hvdtrain.sharing.schedule import Schedule, Slot
from hvdtrain.sharing.sizes import Product, RowCount, Size, Symbol
from hvdtrain.sharing.streams import Streams, draws_in, seeds_of
from hvdtrain.sharing.summary import summarize


class Results(enum.Enum):
    """What a call of a step returns."""

    #: One machine's results, on every rank.
    WHOLE = enum.auto()
    #: Estimates from this rank's rows, which cost no round trip. For results that need not be exact.
    ESTIMATES = enum.auto()
    #: This rank's rows of each result that has rows, for the caller to join later. The others are whole.
    OWN_ROWS = enum.auto()
    #: The step stops at its gradients, and returns this rank's terms of them.
    GRADIENTS = enum.auto()


class Input(NamedTuple):
    """One tensor of the batch."""

    #: The whole tensor's shape in the current batch.
    shape: tuple[int, ...]
    #: Its number of rows divided by the batch's, if it is split. 0 means that every rank has all of it.
    multiple: int


@dataclass(frozen=True)
class Variant:
    """Everything that a program depends on, apart from its trace."""

    results: Results
    #: Each rank's first row, followed by the number of rows. None if they are an argument of each call.
    edges: tuple[int, ...] | None
    #: Whether each rank has a batch of its own, which cannot be joined to the others.
    averages: bool
    compiles: bool
    waits: bool
    #: Whether only rank 0 runs the script, and so has its files and its Python functions.
    has_workers: bool
    #: Whether the rows that the `edges` divide are in no input, but are drawn or held by the step itself.
    finds_rows: bool = False
    #: Whether rank 0 runs the step by itself, on whole inputs.
    is_unshared: bool = False
    #: Whether the program serves only the current shape of a row, although the trace leaves that shape open.
    fixes_sizes: bool = False


class Trace(NamedTuple):
    """What a program needs of a concrete function, in a form that can be sent to a worker."""

    #: Planning changes the block, so each attempt needs a fresh one.
    block: Block
    captured_inputs: list[tf.Tensor]
    trainable_variables: list[tf.Variable]
    #: For each result, whether it is a dense tensor, rather than a component of a ragged or sparse one.
    dense_results: list[bool]

    @staticmethod
    def read(function: Any, *, in_xla: bool) -> "Trace":
        block = read_graph(function.graph, in_xla=in_xla)
        leaves = [each for each in tf.nest.flatten(function.structured_outputs) if each is not None]
        dense = [isinstance(leaf, tf.Tensor) for leaf in leaves for _ in tf.nest.flatten(leaf, True)]
        return Trace(block, list(function.captured_inputs), list(function.trainable_variables), dense)


class Plan:
    """How a trace would run on this rank. Making one builds no ops, and needs no other rank."""

    def __init__(
        self,
        job: Job,
        trace: Trace,
        inputs: Sequence[Input],
        variant: Variant,
        accumulators: Sequence[tf.Variable],
        is_cautious: bool,
    ) -> None:
        self._job, self._trace, self._inputs, self._variant = job, trace, inputs, variant
        self._split = [index for index, each in enumerate(inputs) if each.multiple]
        self._is_divided = bool(self._split or variant.finds_rows)
        self._schedule = self._plan(trace.block, accumulators, is_cautious)

    def _plan(self, block: Block, accumulators: Sequence[tf.Variable], is_cautious: bool) -> Schedule:
        variant, engine = self._variant, self._job.replica.engine
        self._edit(block, accumulators)
        self._rows = self._count_rows()
        rows = self._rows if self._is_divided else None
        planner = Planner(rows, variant.compiles, is_cautious, variant.waits, variant.finds_rows)
        self._symbols = self._describe_inputs(planner, block)
        planner.plan(block)
        dense = itertools.chain(self._trace.dense_results, itertools.repeat(False))
        wants = list(map(self._wanted_of, block.outputs, dense))
        planner.split_where_wanted(block, wants)
        round_alike(block, on_gpu=self._job.devices.gpu is not None)
        symbols = {*self._symbols, *(self._rows.symbols if isinstance(self._rows, Product) else ())}
        kept_equal = self._values_of(block, [*self._trace.trainable_variables, *accumulators])
        settings = Settings(
            *(self._rows, symbols, variant.waits, variant.averages, kept_equal, engine.compiles),
            has_workers=variant.has_workers,
            is_unshared=variant.is_unshared,
        )
        whole = {block.inputs[index]: Slot(block.inputs[index], REPLICATED) for index in self._split}
        return lower(block, wants, settings, whole)

    def _edit(self, block: Block, accumulators: Sequence[tf.Variable]) -> None:
        variant = self._variant
        passes.drop_idle_markers(block, waits=variant.waits)
        if not variant.waits:
            passes.normalize_over_own_rows(block)
        if variant.results is Results.GRADIENTS:
            passes.keep_only_the_gradients(block)
        #: The variables that each rank accumulates locally, until the caller averages them.
        self.unsummed: list[tf.Variable] = []
        if variant.results is Results.ESTIMATES or variant.averages:
            candidates = self._values_of(block, accumulators)
            found = passes.find_accumulators(block, candidates)
            if not (variant.averages and variant.waits):
                self.unsummed = [candidates[each] for each in found]
                passes.estimate_the_outputs(block)

    def _values_of(self, block: Block, variables: Sequence[tf.Variable]) -> dict[Value, tf.Variable]:
        """Map the block's inputs that are handles of these variables to the variables."""
        values = dict(
            zip(map(id, self._trace.captured_inputs), block.inputs[len(self._inputs) :], strict=True)
        )
        return {values[id(each.handle)]: each for each in variables if id(each.handle) in values}

    def _count_rows(self) -> Size:
        if not self._is_divided:
            return sizes.symbol(is_rows=True)
        if self._variant.edges:
            return RowCount(self._variant.edges[-1])
        first = self._inputs[self._split[0]]
        return sizes.symbol(first.shape[0] // first.multiple, is_rows=True)

    def _describe_inputs(self, planner: Planner, block: Block) -> dict[Symbol, tuple[int, int]]:
        """Return the input and the axis of each size that may vary from batch to batch."""
        symbols = {}
        for index, (value, given) in enumerate(zip(block.inputs, self._inputs, strict=False)):
            static = given.shape if self._variant.compiles else value.static_shape
            if given.multiple and self._variant.fixes_sizes:
                static = given.shape
            elif static is None and given.multiple:
                static = (None,) * len(given.shape)
            dims: list[Any] = list(static or ())
            if given.multiple:
                dims[0] = sizes.multiply(self._rows, given.multiple)
            for axis in [axis for axis, size in enumerate(dims) if size is None]:
                dims[axis] = sizes.symbol(given.shape[axis])
                symbols[dims[axis].symbols[0]] = index, axis
            layout = Split(0) if given.multiple else REPLICATED
            planner.assume(value, Facts(None if static is None else tuple(dims), layout, has_rows=True))
        for value in block.inputs[len(self._inputs) :]:
            is_table = self._variant.finds_rows and len(value.static_shape or ()) > 1
            planner.assume(value, Facts(has_rows=is_table))
        return symbols

    def _wanted_of(self, result: Value, is_dense: bool) -> Want:
        if self._variant.results is Results.GRADIENTS:
            return AS_HELD
        keeps_rows = self._variant.results is not Results.WHOLE and is_dense and result.layout == Split(0)
        return Split(0) if keeps_rows else REPLICATED


class Program(Plan):
    """A plan that has been built into a function for this rank.

    Building one is collective, unless the ranks have batches of their own. If it raises `CannotConvert`, it
    does so on all ranks, and a second attempt with `is_cautious` will succeed.
    """

    def __init__(
        self,
        job: Job,
        trace: Trace,
        inputs: Sequence[Input],
        variant: Variant,
        streams: Streams,
        accumulators: Sequence[tf.Variable],
        is_cautious: bool,
    ) -> None:
        self.input_count, block = len(inputs), trace.block
        try:
            super().__init__(job, trace, inputs, variant, accumulators, is_cautious)
        except CannotConvert as error:
            raise agreed(error) from None
        if job.workers:
            job.workers.originals.note_step_inputs(trace.captured_inputs)
        draws = draws_in(block)
        self._streams = streams.of(draws, self._agree(list(map(seeds_of, draws))))
        self._kernels = {} if variant.compiles else streams.kernels_of(block)
        self._estimates = variant.averages or not variant.waits or any(x.is_local for x in block.all_nodes())
        whole = dict(zip(self._split, self._schedule.inputs[len(block.inputs) :], strict=True))
        #: The indices of the split inputs that the program also needs whole.
        self.whole_inputs = [index for index, slot in whole.items() if slot in self._schedule.used]
        #: The indices of the results that hold only this rank's rows.
        self.own_results = [i for i, slot in enumerate(self._schedule.outputs) if slot.layout == Split(0)]
        self.communicates = self._schedule.communicates
        self._round_trips, self.takes_edges = 0, not variant.edges
        #: Whether the whole step is a single XLA program.
        self.is_one_program = False
        self.function = self._build(block)
        self.summary = summarize(block, self._round_trips)
        del self._schedule
        self._trace = trace._replace(block=Block([], [], []))

    def __call__(self, inputs: list[tf.Tensor]) -> Any:
        """Run on this rank's part of each input, then the `whole_inputs`, then the edges if `takes_edges`."""
        return compat.call_flat(self.function, inputs)

    def _agree(self, seeds: list[Any]) -> list[Any]:
        """Make sure that all ranks will send the same messages, and return rank 0's seeds."""
        if self._variant.averages or self._variant.is_unshared:
            return seeds
        everyone = self._job.world.allgather((self._schedule.messages(), len(seeds), seeds))
        if any(theirs[:2] != everyone[0][:2] for theirs in everyone):
            raise agreed(
                HvdtrainError(
                    "the ranks have traced different steps, so they cannot share one. A step must do the "
                    "same on every rank: it cannot depend on hvd.rank(), or on anything else that differs"
                )
            )
        return everyone[0][2]

    def _build(self, block: Block) -> Any:
        variant, engine, specs = self._variant, self._job.replica.engine, self._specs(block)
        can_compile = engine.compiles or not self._schedule.communicates
        if variant.compiles and can_compile and not any(node.avoids_xla for node in block.nodes):
            function, obstacle = xla.try_to_compile(self._emit, *specs)
            self.is_one_program = not obstacle
            if not obstacle:
                return function
        return tf.function(self._emit, autograph=False).get_concrete_function(*specs)

    def _specs(self, block: Block) -> list[tf.TensorSpec]:
        def spec(index: int, rows: int | None) -> tf.TensorSpec:
            value, multiple = block.inputs[index], self._inputs[index].multiple
            if value.facts.dims is None:
                return tf.TensorSpec(None, value.dtype)
            shape = [int(each) if isinstance(each, int) else None for each in value.dims]
            return tf.TensorSpec([rows and rows * multiple, *shape[1:]] if multiple else shape, value.dtype)

        edges, rank = self._variant.edges, self._job.world.rank
        own, total = (edges[rank + 1] - edges[rank], edges[-1]) if edges else (None, None)
        specs = [spec(index, own) for index in range(len(self._inputs))]
        specs += [spec(index, total) for index in self.whole_inputs]
        return specs if edges else [*specs, tf.TensorSpec([self._job.world.size + 1], tf.int32)]

    def _emit(self, *given: tf.Tensor) -> list[tf.Tensor]:
        variant, count = self._variant, len(self._inputs)
        symbols = {each: tf.shape(given[index])[axis] for each, (index, axis) in self._symbols.items()}
        rank = Rank(
            self._job.replica.engine,
            variant.edges or given[-1],
            self._rows,
            symbols,
            self._streams | self._kernels,
            estimates=self._estimates,
            draws_in_xla=variant.compiles,
        )
        whole = dict(zip(self.whole_inputs, given[count:], strict=False))
        inputs = [*given[:count], *self._trace.captured_inputs, *map(whole.get, self._split)]
        in_parts = variant.compiles and not compat.in_xla()
        results = self._schedule.emit(rank, inputs, compiles_rounds=in_parts)
        self._round_trips = rank.round_trips
        return results
