"""`hvdtrain doctor`: check each host and the link between them, and say how to launch."""

import argparse
import sys
import textwrap
from collections import Counter
from collections.abc import Iterator
from functools import partial

from hvdtrain.cli.parser import Parser
from hvdtrain.cli.ranks import on_all_ranks
from hvdtrain.cluster.placement import share_cores
from hvdtrain.cluster.world import World, name_ranks
from hvdtrain.doctor.advice import Finding, collect_findings, compression_advice, launch_lines
from hvdtrain.doctor.facts import Host, avoid_bridges, examine_host
from hvdtrain.errors import EXIT_FAILED
from hvdtrain.parallel.tensorflow.devices import load_tensorflow
from hvdtrain.trainer.settings import DECLARED

_STALL_SECONDS = 30


def main(argv: list[str]) -> int:
    parser = Parser(
        prog="hvdtrain doctor",
        description="Check each host and the link between them. Run it alone, or under your launcher. "
        "It exits with 1 if it finds something that would stop training.",
    )
    depth = parser.add_mutually_exclusive_group()
    depth.add_argument("--quick", action="store_true", help="do not load TensorFlow and Horovod")
    depth.add_argument(
        "--self-test",
        action="store_true",
        help="also train a small model with each engine and wire format, and compare the result with a CPU's",
    )
    parser.add_settings({"stall_timeout": DECLARED["stall_timeout"]}, {"stall_timeout": _STALL_SECONDS})
    parser.set_defaults(stall_timeout=_STALL_SECONDS)

    undo = avoid_bridges()

    def doctor(world: World, flags: argparse.Namespace) -> int:
        undo()
        status = _examine(world, flags.quick)
        return _self_test(world) if flags.self_test and not status else status

    return on_all_ranks(lambda: (parser.parse_args(argv),), doctor, same_versions=False)


def _show(world: World, *lines: str, end: str = "\n\n") -> None:
    if world.is_chief:
        sys.stdout.write("\n".join(lines) + end)
        sys.stdout.flush()


def _self_test(world: World) -> int:
    devices = load_tensorflow(world)
    from hvdtrain.doctor.self_test import trials

    show, passed = partial(_show, world, end="\n"), True
    used = Counter(world.allgather(devices.label))
    show(f"Self-test against one CPU, on {'; '.join(f'{count} x {name}' for name, count in used.items())}")
    show("  engine   format   error    limit    replicas  ms/step  result")
    for trial in trials(world, devices):
        passed &= trial.passed
        if trial.wire is None:
            show(f"  {trial.engine:<9}not tried: {trial.skipped}")
            continue
        show(
            f"  {trial.engine:<9}{trial.wire.name:<9}{trial.error:<9.1e}{trial.limit:<9.1e}"
            f"{'equal' if trial.replicas_equal else 'DIFFER':<10}{1000 * trial.step_seconds:<9.1f}"
            f"{'ok' if trial.passed else 'FAILED'}"
        )
    show("Passed." if passed else "FAILED. Please put all of this output in a bug report.")
    return 0 if passed else EXIT_FAILED


def _examine(world: World, quick: bool) -> int:
    show = partial(_show, world)
    threads = world.allgather(share_cores(world))
    with world.long_phase("examining the host"):
        own = examine_host(with_tensorflow=not quick) if world.local_rank == 0 else None
    hosts = [host for host in world.allgather(own) if host]
    ranks = Counter(world.hosts)
    for host in hosts:
        local = [count for count, name in zip(threads, world.hosts, strict=True) if name == host.name]
        show(*_describe(host, local))

    findings = collect_findings(hosts, ranks)
    # Print these before testing the link, so that if that test hangs, the fix is already on the screen.
    show("Findings", *(map(_wrap, findings) if findings else ["  none"]))
    show("Launch with", *(f"  {line}" for line in launch_lines(hosts, ranks, launched=world.size > 1)))
    if len(hosts) > 1:
        show(
            "Open MPI's mpirun gives other hosts only the variables that you name, as in `-x XLA_FLAGS`.",
            "`hvdtrain launch` passes them on by itself.",
        )
    if world.size == 1:
        show("To check other hosts and the link, run `hvdtrain doctor` under your launcher.")
        return EXIT_FAILED if any(finding.fatal for finding in findings) else 0

    from hvdtrain.doctor.link import measure_link

    link = measure_link(world)
    wrong = (
        f"WRONG for {name_ranks(link.wrong_ranks, world.hosts)}. Report this to the cluster's administrators."
    )
    show(
        f"Link between {world.size} ranks on {len(hosts)} host{'s' * (len(hosts) > 1)}",
        f"  allreduce   {wrong if link.wrong_ranks else 'correct'}",
        f"  latency     {link.latency_seconds * 1e6:.1f} us to {name_ranks([link.far_rank], world.hosts)}",
        f"  bandwidth   {link.bytes_per_second * 8e-9:.3g} Gbit/s each way, on the ring's slowest hop",
        "  advice      "
        + compression_advice(link.bytes_per_second, world.size, len(hosts), link.latency_seconds),
    )
    return EXIT_FAILED if link.wrong_ranks or any(finding.fatal for finding in findings) else 0


def _describe(host: Host, threads: list[int]) -> Iterator[str]:
    yield f"Host {host.name}"
    yield f"  interpreter {host.python}"
    yield f"  versions    {', '.join(f'{name} {version}' for name, version in host.versions.items())}"
    yield f"  MPI library {host.mpi or 'none'}"
    yield f"  mpirun      {host.mpirun or 'none'}" + f" ({host.mpirun_version})" * bool(host.mpirun_version)
    yield f"  CPUs        {host.cpus}; threads by rank: {', '.join(map(str, threads))}"
    if host.stack is None:
        yield "  GPUs        not checked"
    else:
        yield f"  GPUs        {', '.join(host.stack.gpus or ['none'])}"
        if host.stack.horovod_nccl is not None:
            yield f"  Horovod     loads, {'with' if host.stack.horovod_nccl else 'without'} NCCL"
    networks = [
        f"{each.name} {each.address}" + (f" ({each.megabits / 1000:g} Gbit/s)" if each.megabits else "")
        for each in host.interfaces
    ]
    yield f"  interfaces  {', '.join(networks) or 'loopback only'}"


def _wrap(finding: Finding) -> str:
    label = "  problem     " if finding.fatal else "  note        "
    lines = textwrap.wrap(finding.text, 110 - len(label), break_long_words=False, break_on_hyphens=False)
    return label + f"\n{' ' * len(label)}".join(lines)
