"""How a rank communicates with `hvdtrain launch`: through a local folder that the host's agent watches."""

import contextlib
import json
import os
import socket
from dataclasses import dataclass
from pathlib import Path

VARIABLE = "HVDTRAIN_LAUNCH"
EVENTS = "events"


@dataclass(frozen=True)
class Supervision:
    """What the supervisor tells the ranks. The environment variable `VARIABLE` holds it as JSON."""

    #: The supervisor's unique id.
    supervisor: str
    #: The number of this launch, from 1.
    launch: int
    #: The agent's folder, by the host's name.
    folders: dict[str, str]
    #: The folders of checkpoints that earlier launches have saved to.
    saved: list[str]


def supervision() -> Supervision | None:
    return Supervision(**json.loads(os.environ[VARIABLE])) if VARIABLE in os.environ else None


def tell(event: str, **details: object) -> None:
    """Report an event to the supervisor, if there is one."""
    if (given := supervision()) and (folder := given.folders.get(socket.gethostname())):
        line = json.dumps({"event": event, "launch": given.launch, **details}) + "\n"
        with contextlib.suppress(OSError), Path(folder, EVENTS).open("ab", buffering=0) as file:
            file.write(line.encode())


def has_gone() -> bool:
    """Whether the agent on this host has ended, and has taken its folder with it."""
    folder = (given := supervision()) and given.folders.get(socket.gethostname())
    return bool(folder and not os.path.isdir(folder))


def stop_file(folder: str | Path, launch: int) -> Path:
    return Path(folder, f"stop-{launch}")


def asked_to_stop() -> bool:
    """Whether the supervisor asks this launch to stop.

    The request is a file, because a signal would kill a rank that has not yet installed its handler.
    """
    given = supervision()
    folder = given and given.folders.get(socket.gethostname())
    return bool(given and folder and stop_file(folder, given.launch).exists())
