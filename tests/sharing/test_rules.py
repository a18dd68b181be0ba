"""Each rule on the ranks' parts must give the parts of what the op gives on the whole batch."""

import pytest
import tensorflow as tf

from hvdtrain.sharing import sizes
from hvdtrain.sharing.graph import Facts, read_graph
from hvdtrain.sharing.layouts import REPLICATED, SUM, Opaque, Split
from hvdtrain.sharing.planner import Planner
from hvdtrain.sharing.rules import RULES, images, linear
from tests.ranks import Ranks, extra, on, slow
from tests.sharing import cases, harness
from tests.sharing.harness import ROWS


def _run_all(group, tables):
    def function(batch):
        tensors, results = cases.Tensors(batch, tables), {}
        for name, case in group.items():
            with tf.name_scope(f"case_{name}"):
                if case.gradients:
                    results[name] = harness.with_gradients(
                        lambda f=case.function: f(tensors), tensors.sources
                    )
                else:
                    results[name] = case.function(tensors)
        return results

    return function


def _nodes_of(name, nodes):
    for node in nodes:
        if f"case_{name}/" in node.op.name:
            yield node
            yield from (each for block in node.blocks for each in block.all_nodes())


def _faults_in_the_plan(name, case, block):
    nodes = list(_nodes_of(name, block.nodes))
    split = {each.type for each in nodes if harness.runs_split(each)}
    terms = {each.type for each in nodes if harness.runs_on_terms(each)}
    whole = {each.type for each in nodes} - split - terms
    gathering = (
        [] if case.gathers or case.whole else [each.op.name for each in nodes if harness.gathers(each)]
    )
    wrong = (set(case.split.split()) - split) | (set(case.terms.split()) - terms)
    return [*wrong, *(set(case.whole.split()) - whole), *gathering]


@on(extra(Ranks(3, "mpi")))
@pytest.mark.parametrize("group", cases.GROUPS)
@pytest.mark.parametrize("is_static", [True, False], ids=["static", "any-sizes"])
@pytest.mark.parametrize("seed", [0, slow(1), slow(2)])
def test_each_rule_gives_the_parts_of_the_whole_op(world, group, is_static, seed):
    tf.random.set_seed(seed)
    step = harness.shared(_run_all(cases.GROUPS[group], cases.Tables()))
    shapes = [(ROWS + 3 * seed, ROWS), *([] if is_static else [(4, 3), (7, 7)])]
    faults = {}
    with harness.recorded_plans() as blocks:
        for rows, length in shapes:
            batch = cases.batch(rows, length, seed)
            faults |= harness.differences(world, step, batch, None if is_static else cases.any_sizes(batch))
    (block,) = blocks
    plans = {name: _faults_in_the_plan(name, case, block) for name, case in cases.GROUPS[group].items()}
    faults |= {f"the plan of {name}": each for name, each in plans.items() if each}
    assert not faults, "\n".join(f"{name}: {each}" for name, each in faults.items())


def test_no_rule_lacks_a_case():
    """The test above fails unless each op that a case names has really run in that way."""

    def named(way):
        return {
            op for group in cases.GROUPS.values() for x in group.values() for op in getattr(x, way).split()
        }

    never_split = {"Range", "RandomUniformInt", "TruncatedNormal", "StatelessTruncatedNormalV2"}
    never_split |= {"StatelessRandomUniformIntV2", "StatelessRandomUniformFullIntV2", "RaggedTensorToTensor"}
    assert never_split <= named("whole")
    assert set(RULES) - named("split") == {*never_split, *images.RNNS, *images.RNN_GRADIENTS}
    assert named("terms") == {*linear.LINEAR_IN, *linear.ADDITIVE}


@pytest.mark.parametrize("mode", ["lstm", "gru"])
@pytest.mark.parametrize(("version", "axis"), [("", 1), ("V2", 1), ("V3", 1), ("V3", 0)])
def test_cudnn_gets_each_ranks_own_sequences(version, axis, mode):
    """These ops have no kernel for a CPU, so only their plans can be checked here."""

    def function(sequences, state, lengths, weights):
        given = {"input": sequences, "input_h": state, "params": weights, "rnn_mode": mode}
        given["input_c"] = state if mode == "lstm" else 0.0
        given |= {"sequence_lengths": lengths, "time_major": axis == 1} if version == "V3" else {}
        results = getattr(tf.raw_ops, f"CudnnRNN{version}")(**given)
        names = ["output", "output_h", "output_c", "reserve_space", "host_reserved"]
        given |= dict(zip(names, results, strict=False))
        given |= {f"{name}_backprop": given[name] for name in names[:3]}
        return getattr(tf.raw_ops, f"CudnnRNNBackprop{version}")(**given)

    rows = sizes.symbol(is_rows=True)
    dims = (
        [(7, rows, 4), (1, rows, 3), (rows,), (96,)] if axis else [(rows, 7, 4), (rows, 1, 3), (rows,), (96,)]
    )
    shapes = [[None if size is rows else size for size in each] for each in dims]
    specs = map(tf.TensorSpec, shapes, [tf.float32, tf.float32, tf.int32, tf.float32])
    block = read_graph(
        tf.function(function, autograph=False).get_concrete_function(*specs).graph, in_xla=False
    )
    planner = Planner(rows, in_xla=False)
    for value, each, layout in zip(
        block.inputs, dims, [Split(axis), REPLICATED, Split(0), REPLICATED], strict=True
    ):
        planner.assume(value, Facts(each, layout))
    planner.plan(block)
    forward, backward = (node for node in block.nodes if node.type.startswith("Cudnn"))
    state = [Split(axis), Split(axis), Split(axis) if mode == "lstm" else REPLICATED]
    assert list(forward.choice.outputs) == [*state, *[Opaque()] * (1 + bool(version))]
    assert list(backward.choice.outputs) == [*state, SUM]
    assert not harness.gathers(forward) and not harness.gathers(backward)
