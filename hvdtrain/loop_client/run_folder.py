"""The config.json of a script with a loop of its own."""

import logging
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from hvdtrain.checkpoint import RunFolder, cloud
from hvdtrain.checkpoint.files import write_json
from hvdtrain.cluster import supervised
from hvdtrain.cluster.versions import loaded_versions
from hvdtrain.errors import InputError
from hvdtrain.exchange.formats import WireFormat
from hvdtrain.job import Job
from hvdtrain.keras_client.resume.ledger import ledgers
from hvdtrain.keras_client.state import DistributeOptions, summaries_by_folder
from hvdtrain.masking import masked_script_command
from hvdtrain.sharing.summary import Summary

log = logging.getLogger(__name__)


class LoopFolder:
    """Writes config.json for a script's own loop.

    If the script calls `fit` too, the file is that fit's, and only gains entries under `shared`.
    """

    def __init__(self, job: Job, options: DistributeOptions) -> None:
        assert options.run
        self._job, self._options, self._run = job, options, options.run
        self._has_written = False

    def write(self, summary: Summary | None, wire: WireFormat) -> None:
        name = self._run.folder
        summaries_by_folder()[name] += [summary] if summary else []
        mirror = cloud.mirror_of(name) if cloud.is_remote(name) else None
        folder = RunFolder(mirror.path if mirror else name)
        if self._job.fits:  # The fit holds the folder's lock, and uploads it.
            if folder.is_ours():
                write_json(folder.config, folder.read_config() | self._shared())
            return
        try:
            with ExitStack() as stack:
                if mirror:
                    mirror.open()
                    stack.callback(mirror.close)
                folder.lock()
                stack.callback(folder.close)
                self._write(folder, mirror, wire)
        except BlockingIOError:
            raise InputError(
                f"another job is using the run folder {name}: wait, or give another --output-dir"
            ) from None

    def _write(self, folder: RunFolder, mirror: cloud.Mirror | None, wire: WireFormat) -> None:
        stored, given = folder.read_config(), supervised.supervision()
        is_first = not (self._has_written or any(each.has_begun for each in ledgers().values()))
        is_relaunch = given is not None and stored.get("supervisor") == given.supervisor
        is_foreign = folder.holds_foreign_files() or (stored and not stored.get("script"))
        if is_first and is_foreign and not self._run.restart:
            raise InputError(
                f"--output-dir {self._run.folder} holds results that are not this script's: give another "
                "folder, or --restart, which moves them aside"
            )
        if mirror:
            mirror.claim()
        if is_first and self._run.restart and not is_relaunch and (aside := folder.move_aside()):
            log.info("moved the old run to %s", mirror.keep_aside(aside) if mirror else aside)
            stored = {}
        is_of_a_fit = "parameters" in stored
        folder.write_config((stored if is_of_a_fit else self._describe(wire)) | self._shared())
        self._has_written = True
        if mirror:
            mirror.flush()

    def _shared(self) -> dict[str, Any]:
        fields = ("work", "round_trips", "unshared_ops")
        summaries = summaries_by_folder()[self._run.folder]
        return {"shared": [{name: getattr(each, name) for name in fields} for each in summaries]}

    def _describe(self, wire: WireFormat) -> dict[str, Any]:
        job, options, given = self._job, self._options, supervised.supervision()
        assert job.script
        settings = {"strategy": "allreduce", "compression": options.wire.name if options.wire else "auto"}
        is_open = job.replica.has_opened_its_engine
        return {
            "recipe": Path(sys.argv[0]).name,
            "script": True,
            "command": masked_script_command(["python", *sys.argv]),
            "settings": settings | {"sync_batch_norm": options.sync_batch_norm is not False},
            "seed": job.script.seed,
            "world_size": job.world.size,
            "hosts": job.world.hosts,
            "engine": job.replica.engine.name if is_open else None,
            "compression": wire.name,
            "versions": loaded_versions(),
            **({"supervisor": given.supervisor} if given else {}),
        }
