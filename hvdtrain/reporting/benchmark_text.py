"""The benchmark's output, laid out as tf_cnn_benchmarks' is, so that scripts which read that still work."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from hvdtrain.exchange.formats import FORMATS
from hvdtrain.reporting.console import size

_RULE = "-" * 64
#: Makes the median absolute deviation of normal data equal its standard deviation.
_MAD_SCALE = 1.4826


def header(about: Mapping[str, Any]) -> str:
    rows = [
        ("TensorFlow:", about["tensorflow"]),
        ("Model:", about["model"]),
        ("Dataset:", about["dataset"]),
        ("Mode:", about["mode"]),
        ("Batch size:", f"{about['global_batch_size']} global"),
        ("", f"{about['global_batch_size'] / about['world_size']:g} per device"),
        ("Num batches:", about["num_batches"]),
        ("Devices:", about["devices"]),
        ("Optimizer:", about["optimizer"]),
        (
            "Variables:",
            f"{about['strategy']}, {FORMATS[about['compression']].label}, {about['engine']} engine",
        ),
    ]
    return "\n".join([*(f"{name:<13}{value}" for name, value in rows), "=" * 10, "Running warm up"])


def row(times: Sequence[float], batch: float, loss: float) -> str:
    """Format one line of progress: one worker's speed over all steps since the warm-up."""
    speeds = [batch / each for each in times]
    error = statistics.pstdev(speeds) / math.sqrt(len(speeds))
    middle = statistics.median(speeds)
    jitter = _MAD_SCALE * statistics.median(abs(speed - middle) for speed in speeds)
    speed = batch / statistics.fmean(times)
    return f"{len(times)}\timages/sec: {speed:.1f} +/- {error:.1f} (jitter = {jitter:.1f})\t{loss:.3f}"


def footer(result: Mapping[str, Any]) -> str:
    lines = [_RULE, f"total images/sec: {result['images_per_second']:.2f}", _RULE]
    if result["world_size"] > 1 and result["mode"] == "training":
        lines += [
            f"scaling efficiency: {result['efficiency']:.1%} of the "
            f"{result['images_per_second_without_exchange']:.2f} images/sec with the exchange off",
            f"exposed communication: {1000 * result['exposed_communication_seconds']:.1f} ms "
            f"of a {1000 * result['step_seconds']:.1f} ms step",
            f"sent per step: {size(result['bytes_per_step'])} by rank 0",
        ]
    return "\n".join(lines)
