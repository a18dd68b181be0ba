"""The routes on more ranks than one machine can run. test_routes.py has them on real ranks."""

import numpy as np
import pytest

from hvdtrain.exchange import arrays
from hvdtrain.exchange.formats import BLOCK, FORMATS
from hvdtrain.exchange.meter import Meter
from hvdtrain.exchange.routes import halving
from hvdtrain.exchange.transport.channel import Channel
from testbed.simulated import SimulatedNetwork
from tests.exchange.samples import TOLERANCE, Summer, relative_error
from tests.ranks import extra, slow


class Job:
    """Ranks that are dealt out to the hosts in turn, each with one tensor of whole blocks."""

    def __init__(self, ranks, per_host, wire, blocks):
        self.network = SimulatedNetwork([f"host{rank % (ranks // per_host)}" for rank in range(ranks)])
        self.ranks = [Summer(transport, [(blocks * BLOCK,)], wire) for transport in self.network.ranks]
        self.given = np.random.default_rng(0).standard_normal((ranks, blocks * BLOCK), np.float32)

    def step(self):
        started = [(rank, rank.start([own])) for rank, own in zip(self.ranks, self.given, strict=True)]
        return np.array([rank.finish(handles)[0] for rank, handles in started])

    def total(self, count):
        return sum(getattr(transport, count) for transport in self.network.ranks)

    @property
    def rounds(self):
        return max(transport.rounds for transport in self.network.ranks)


def assert_sums(job, wire):
    sums, expected = job.step(), job.given.sum(0, dtype=float)
    assert (sums == sums[0]).all() and all(rank.finite for rank in job.ranks)
    assert relative_error([sums[0]], [expected]) < TOLERANCE[wire]
    if FORMATS[wire].feedback:
        unsent = np.sum([rank.residual()[0] for rank in job.ranks], 0, dtype=float)
        assert relative_error([sums[0] + unsent], [expected]) < 1e-12
    assert job.total("bytes_sent") == sum(rank.meter.bytes_sent for rank in job.ranks)


@pytest.mark.parametrize(("ranks", "per_host"), [(64, 1), (64, 8), slow(512, 8)])
def test_the_ring_sums_in_fp32(ranks, per_host, monkeypatch):
    monkeypatch.setattr(halving, "_SHORT_MESSAGE", 0)
    job = Job(ranks, per_host, "none", blocks=2)
    assert_sums(job, "none")
    size, hops = 4 * 2 * BLOCK, 2 * (ranks - 1)
    assert (job.rounds, job.total("messages"), job.total("bytes_sent")) == (hops, hops * ranks, hops * size)
    assert job.total("bytes_between_hosts") == hops * size // per_host


@pytest.mark.parametrize(
    ("ranks", "per_host", "wire"),
    [
        *((64, 1, wire) for wire in FORMATS if wire != "none"),
        (64, 8, "q4"),
        (512, 8, "q1"),
        (512, 8, "q8"),
        (32, 1, "q2"),
        slow(529, 1, "q4"),
    ],
)
def test_stripes_sum_codes_with_an_error_that_does_not_grow_with_the_ranks(ranks, per_host, wire):
    hosts = ranks // per_host
    job = Job(ranks, per_host, wire, blocks=hosts)
    assert_sums(job, wire)
    levels, peers = {32: (1, 31), 64: (2, 7 + 7), 8: (1, 7), 529: (2, 22 + 22)}[hosts]
    assert job.rounds == 2 * levels + (per_host if per_host > 1 else 0)
    assert job.total("messages") == 2 * hosts * peers + 2 * (ranks - hosts)
    assert job.total("bytes_between_hosts") == 2 * (hosts - 1) * hosts * 4 * FORMATS[wire].words


@pytest.mark.parametrize("ranks", [1, 2, 4, 5, 6, 7, 12, 63, 64, 65, extra(512)])
def test_a_small_sum_takes_few_rounds(ranks):
    job, levels = Job(ranks, 1, "none", blocks=2), ranks.bit_length() - 1
    assert_sums(job, "none")
    assert job.rounds <= max(2 * levels - 1, 0) + 2 * (ranks != 2**levels)
    assert job.total("bytes_sent") == 2 * (ranks - 1) * 4 * 2 * BLOCK


@pytest.mark.parametrize("size", [0, 1, 1000])
def test_a_plain_collective_of_few_values_on_64_ranks(size):
    network = SimulatedNetwork(["a"] * 64)
    channels = [Channel(each, each.ring, 1, Meter()) for each in network.ranks]
    given = [np.full(size, -0.0 if each.rank % 3 else 0.0, np.float32) for each in channels]
    pairs = zip(channels, given, strict=True)
    futures = [each.transport.start(arrays.allreduce(each, own, np.minimum)) for each, own in pairs]
    assert len({network.ranks[0].wait(future).tobytes() for future in futures}) == 1
    assert max(each.rounds for each in network.ranks) <= 11


@pytest.mark.parametrize("wire", ["fp16", "q4"])
@pytest.mark.parametrize(("ranks", "blocks"), [(33, 2), (37, 50), (47, 11)])
def test_two_levels_on_a_grid_with_rows_of_two_lengths(ranks, blocks, wire):
    job = Job(ranks, 1, wire, blocks)
    assert_sums(job, wire)
    assert relative_error([job.step()[0]], [job.given.sum(0)]) < 2 * TOLERANCE[wire] and job.rounds == 4


@pytest.mark.slow
def test_alexnet_in_one_bit_on_512_ranks_posts_few_messages():
    from benchmarks.projection import count, sizes_of

    assert count(sizes_of("alexnet"), FORMATS["q1"], 512).messages <= 2500  # and as many receives


@pytest.mark.parametrize("wire", ["none", "q4"])
def test_one_ranks_non_finite_value_reaches_all_even_with_fewer_blocks_than_ranks(wire):
    job = Job(64, 2, wire, blocks=3)
    job.given[41, 700] = np.inf
    job.step()
    assert not any(rank.finite for rank in job.ranks)


def test_a_broadcast_takes_a_round_for_each_doubling():
    network = SimulatedNetwork(["a"] * 512)
    channels = [Channel(each, each.ring, 1, Meter()) for each in network.ranks]
    futures = [each.transport.start(arrays.broadcast(each, np.array([each.rank]), 77)) for each in channels]
    assert {int(network.ranks[0].wait(future)[0]) for future in futures} == {77}
    assert max(each.rounds for each in network.ranks) == 9


def test_a_rank_that_never_starts_is_a_deadlock():
    job = Job(4, 1, "none", blocks=1)
    with pytest.raises(RuntimeError, match="deadlock"):
        job.ranks[0].sum([job.given[0]])
