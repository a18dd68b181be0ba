"""The text of the two lines that `tally.py` prints, with advice on what would speed up the run most."""

from dataclasses import astuple, dataclass
from typing import NamedTuple

from hvdtrain.exchange.formats import WireFormat
from hvdtrain.parallel.tensorflow.devices import Devices

#: A run has gained nothing if its estimated speed-up over one rank is no more than this.
_LEAST_GAIN = 1.1
#: If no kind of overhead takes at least this share of the time, only more hardware would help.
_NOTICEABLE = 0.15


class Ranks(NamedTuple):
    size: int
    hosts: int
    #: The devices of rank 0.
    devices: Devices
    #: Whether the user gives options as flags of `hvdtrain run`, and not as arguments of `distribute`.
    has_flags: bool


@dataclass
class Times:
    """The seconds that rank 0 has spent in a script's steps."""

    #: The time in arithmetic of which each rank did a part, and in arithmetic that rank 0 did in full.
    shared: float = 0.0
    unshared: float = 0.0
    #: The fixed cost of the calls.
    calling: float = 0.0
    waiting_for_ranks: float = 0.0
    waiting_for_input: float = 0.0
    tracing: float = 0.0
    #: The time waiting for input of which each rank loads a part.
    waiting_for_shared_input: float = 0.0


def first_line(ranks: Ranks, step: str, work: float, wire: WireFormat | None) -> str:
    hardware = f"{_counted(ranks.size, 'rank')} on {_counted(ranks.hosts, 'host')} ({ranks.devices.label})"
    gradients = f", and gradients travel as {wire.label}" if wire and work else ""
    return f"{hardware}. {100 * work // 1:.0f}% of the work of {step} is shared{gradients}."


def last_line(ranks: Ranks, times: Times, seconds: float, wire: WireFormat | None) -> str:
    if ranks.size == 1:
        return f"{seconds:.1f} s on one rank, which had nobody to share with. -np or -H starts more."
    outside = max(seconds - sum(astuple(times)), 0)
    parts = {
        "in shared work": times.shared,
        "in work that was not shared": times.unshared,
        "in the fixed cost of each step": times.calling,
        "waiting for other ranks": times.waiting_for_ranks,
        "waiting for input": times.waiting_for_input + times.waiting_for_shared_input,
        "tracing": times.tracing,
        "in the script's other code": outside,
    }
    shares = [(round(100 * each / seconds), name) for name, each in parts.items()]
    spent = ", ".join(f"{share}% {name}" for share, name in sorted(shares, reverse=True) if share)
    # One rank would have done all ranks' parts of the work and of the input.
    divided = times.shared + times.waiting_for_shared_input
    alone = seconds - times.waiting_for_ranks + (ranks.size - 1) * divided
    has_gained = alone > _LEAST_GAIN * seconds
    verdict = "" if has_gained else f" The run gained nothing from its {ranks.size} ranks."
    return f"{seconds:.1f} s: {spent}.{verdict} {_best_change(ranks, times, seconds, outside, wire)}"


def _best_change(ranks: Ranks, times: Times, seconds: float, outside: float, wire: WireFormat | None) -> str:
    def option(flag: str, argument: str) -> str:
        return flag if ranks.has_flags else argument

    if not any(astuple(times)):
        return "Only fit, evaluate, predict and a tf.function of a batch can be shared, and it called none."
    if ranks.hosts == 1 or not wire:
        for_waiting = f"use larger batches, or {option('--balance', 'balance=True')} if some ranks are slower"
    elif wire.feedback:
        for_waiting = "use " + option("--strategy local", 'strategy="local"')
    else:
        for_waiting = "use " + option("--compression auto", 'compression="auto"')
    for_unshared = "remove the cause of the unshared work, which a warning above names"
    has_shared = times.shared or times.calling
    scale_up = option("--scale-up", "scale_up=True")
    loss, change = max(
        (times.waiting_for_ranks, for_waiting),
        (
            times.waiting_for_input + times.waiting_for_shared_input,
            "make the input faster, as with tf.data's prefetch and parallel maps",
        ),
        (times.unshared, for_unshared),
        (times.calling, f"give each step more work, with larger batches or {scale_up}"),
        (
            times.tracing,
            "train for longer, or on fewer shapes of batch, so that tracing takes a smaller share",
        ),
        (outside, "shorten the script's other code, such as its imports, data preparation and callbacks"),
    )
    if not has_shared:
        change = for_unshared
    elif ranks.devices.shared_gpu:
        change = "give each rank a GPU of its own"
    elif ranks.hosts == 1 and not ranks.devices.gpu and loss < times.shared:
        change = "add hosts or GPUs: these ranks only divided the cores that one process would have used"
    elif loss < _NOTICEABLE * seconds:
        change = "add ranks"
    return f"To gain most, {change}."


def _counted(count: int, thing: str) -> str:
    return f"{count} {thing}{'s' * (count != 1)}"
