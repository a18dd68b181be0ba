"""One listed host, as the supervisor knows it through its agent."""

import contextlib
import json
import os
import shlex
import signal
import sys
import threading
import time
from collections.abc import Sequence
from ipaddress import IPv4Interface
from queue import SimpleQueue
from subprocess import PIPE, STDOUT, Popen, TimeoutExpired
from typing import IO, Any

from hvdtrain.cluster.network import Interface
from hvdtrain.doctor.facts import Host
from hvdtrain.supervisor.host_list import is_local

_LEAST_LOGIN_SECONDS = 15.0


class Member:
    """Starts a host's agent, and listens to it in a background thread.

    `settings` are sent to the agent. The events that the host's ranks report are put into `events`.
    """

    def __init__(
        self,
        name: str,
        settings: dict[str, Any],
        timeout: float,
        events: SimpleQueue,
        remote_shell: Sequence[str],
    ) -> None:
        self.name, self._timeout, self._events = name, timeout, events
        #: `facts` and `folder` are set once the agent has answered.
        self.facts: Host | None = None
        self.folder = ""
        self.orders_given = self._answered = 0
        self.started_at = self._heard_at = self._running_at = time.monotonic()
        self._ended, self._last_output, self._problem = False, "", ""
        command = [sys.executable, "-P", "-m", "hvdtrain.supervisor.agent"]
        if not is_local(name):
            command = [*remote_shell, name, shlex.join(command)]
        # In a session of its own, so that Ctrl-C reaches only the supervisor.
        self._process = Popen(command, stdin=PIPE, stdout=PIPE, stderr=STDOUT, start_new_session=True)
        threading.Thread(target=self._listen, args=[self._process.stdout], daemon=True).start()
        self._write(settings)

    def order(self, **order: Any) -> None:
        """Send the agent an order. An empty one only shows it that the supervisor is alive."""
        self.orders_given += 1
        self._write({"number": self.orders_given, **order})

    def has_answered(self, orders: int) -> bool:
        return self.facts is not None and self._answered >= orders

    @property
    def problem(self) -> str:
        """Why the host counts as lost, or an empty string. Once there is a reason, it never changes."""
        now, limit = time.monotonic(), self._timeout
        if self._problem:
            return self._problem
        if self._ended:
            self._problem = self._last_output or "the connection has ended"
        elif now - self._heard_at > (limit if self.facts else max(limit, _LEAST_LOGIN_SECONDS)):
            self._problem = f"no answer for {now - self._heard_at:.0f} s"
        elif self._heard_at - self._running_at > limit:
            self._problem = f"a rank has been frozen for {limit:g} s"
        return self._problem

    def extend_deadlines(self, seconds: float) -> None:
        """Do not count `seconds` against the host, because the supervisor itself was not running."""
        self._heard_at, self._running_at = self._heard_at + seconds, self._running_at + seconds

    def close(self) -> None:
        """Close the agent's input, which makes it kill the host's ranks and then exit."""
        assert self._process.stdin
        with contextlib.suppress(OSError):
            self._process.stdin.close()
        try:
            self._process.wait(0.5 if self.problem else 5)
        except TimeoutExpired:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def _write(self, message: dict[str, Any]) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError):  # `_listen` notices a broken connection.
            self._process.stdin.write(json.dumps(message).encode() + b"\n")
            self._process.stdin.flush()

    def _listen(self, output: IO[bytes]) -> None:
        with output:
            for line in output:
                if line.startswith(b'{"hvdtrain": ') and line.endswith(b"\n"):
                    self._handle_answer(json.loads(line)["hvdtrain"])
                elif line.strip():
                    self._last_output = line.decode(errors="replace").strip()
        self._ended = True

    def _handle_answer(self, answer: dict[str, Any]) -> None:
        now, self._last_output = time.monotonic(), ""
        if not answer.get("stopped"):
            self._running_at = now
        self._heard_at = now
        for event in answer.get("events", ()):
            self._events.put(event)
        if host := answer.get("host"):
            links = [Interface(**i | {"address": IPv4Interface(i["address"])}) for i in host["interfaces"]]
            self.folder, self.facts = answer["folder"], Host(**host | {"interfaces": links})
        self._answered = answer.get("number", 0)
