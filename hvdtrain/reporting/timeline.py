"""`--timeline`: all ranks' spans as one Chrome trace, which Perfetto opens too."""

import json
import logging
from pathlib import Path
from typing import Any

from hvdtrain.checkpoint.files import replacing
from hvdtrain.trainer.records import Listener, Span

log = logging.getLogger(__name__)


class Timeline(Listener):
    def __init__(self, path: Path, hosts: tuple[str, ...]) -> None:
        self._path, self._hosts = path, hosts

    def traced(self, spans: list[Span]) -> None:
        if not spans:
            return
        with replacing(self._path) as scratch:
            scratch.write_text(json.dumps({"traceEvents": trace_events(spans, self._hosts)}))
        log.info("wrote the timeline to %s", self._path)


def trace_events(spans: list[Span], hosts: tuple[str, ...]) -> list[dict[str, Any]]:
    """Return Chrome trace events: a process for each rank, and a thread for each row of each lane.

    A lane gets as many rows as it needs for its overlapping spans.
    """
    zero = min(span.start for span in spans)
    lanes = list(dict.fromkeys(span.lane for span in spans))
    events = [_name("process_name", rank, 0, f"rank {rank} on {host}") for rank, host in enumerate(hosts)]
    ends: dict[tuple[int, str], list[float]] = {}
    for span in sorted(spans, key=lambda span: span.start):
        rows = ends.setdefault((span.rank, span.lane), [])
        row = next((row for row, end in enumerate(rows) if end <= span.start), len(rows))
        thread = 1000 * (lanes.index(span.lane) + 1) + row
        if row == len(rows):
            rows.append(0)
            events.append(_name("thread_name", span.rank, thread, span.lane))
        rows[row] = span.end
        times = {"ts": round(1e6 * (span.start - zero), 1), "dur": round(1e6 * (span.end - span.start), 1)}
        events.append(
            {"ph": "X", "name": span.name, "cat": span.lane, "pid": span.rank, "tid": thread, **times}
        )
    return events


def _name(kind: str, rank: int, thread: int, name: str) -> dict[str, Any]:
    return {"ph": "M", "name": kind, "pid": rank, "tid": thread, "args": {"name": name}}
