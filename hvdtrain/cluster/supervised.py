"""A rank's line to `hvdtrain launch`: a folder on its host, which the supervisor's agent there watches."""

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
    """What the variable holds, as JSON."""

    supervisor: str
    #: Counts that supervisor's launches.
    launch: int
    #: The agent's folder, by the host's name.
    folders: dict[str, str]
    #: The folders of checkpoints that earlier launches have saved to.
    saved: list[str]


def supervision() -> Supervision | None:
    return Supervision(**json.loads(os.environ[VARIABLE])) if VARIABLE in os.environ else None


def tell(event: str, **details: object) -> None:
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
    """The request is a file, because a signal would kill a rank that is not ready for it."""
    given = supervision()
    folder = given and given.folders.get(socket.gethostname())
    return bool(given and folder and stop_file(folder, given.launch).exists())
