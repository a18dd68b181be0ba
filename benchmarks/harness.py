"""What the benchmarks on test hosts share: launching, a record that survives a stop, and tables."""

import json
import signal
import statistics
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hvdtrain.checkpoint.files import write_json
from testbed.hosts import Hosts, missing, start_hosts

ROOT = Path(__file__).parent.parent
#: In bits per second, by their names in tc.
RATES = {"1gbit": 1e9, "100mbit": 1e8}
LINKS = {"unshaped": "unshaped", "1gbit": "1 Gbit/s", "100mbit": "100 Mbit/s"}


@contextmanager
def two_hosts(rate: str | None = None) -> Iterator[Hosts]:
    """Two hosts with one core each."""
    if lack := missing():
        sys.exit(lack)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the hosts and their ranks end too
    with start_hosts(rate=rate, one_core=True) as hosts:
        yield hosts


def launch(hosts: Hosts, *arguments: Any, ranks: int = 2, timeout: float = 7200) -> None:
    """Run Python with one rank on each host."""
    mpirun = ["mpirun", "-np", ranks, "-H", "a,b", "--bind-to", "none", sys.executable]
    hosts.run("a", *mpirun, *arguments, cwd=ROOT, timeout=timeout, check=True)


class Record(dict[str, Any]):
    """Results by name, written as they come. A benchmark that is run again measures only what is missing."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._path = folder.resolve(), folder / "results.json"
        folder.mkdir(parents=True, exist_ok=True)
        super().__init__(json.loads(self._path.read_bytes()) if self._path.exists() else {})

    def once(self, name: str, measure: Callable[[], Any]) -> Any:
        if name not in self:
            print(f"measuring {name}", file=sys.stderr, flush=True)
            self[name] = measure()
            write_json(self._path, self)
        return self[name]


def spread(values: Sequence[float], form: str) -> str:
    """The median, with the range."""
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = ["| " + " | ".join(map(str, row)) + " |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]]) + "\n"
