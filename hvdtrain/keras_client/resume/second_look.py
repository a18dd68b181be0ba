"""A restored fit's batches may yet show that it is another fit than the stored one."""

from collections.abc import Mapping

from hvdtrain import job as jobs
from hvdtrain.keras_client.data_read import DataRead
from hvdtrain.keras_client.resume.identity import FitIdentity
from hvdtrain.keras_client.resume.ledger import Choice, ledger_of
from hvdtrain.trainer.run import Run


def refuse_another_fit(run: Run, identity: FitIdentity, choice: Choice, read: Mapping[str, DataRead]) -> None:
    """Raise if the batches that have been read, or the step on them, are not the stored ones. Collective."""
    if not (run.found and run.found.info.get("identity")):
        return
    info = run.found.info

    def differences() -> list[str]:
        found = identity.differences(info, is_first_fit=choice.number == 1)
        changed = [name for name, each in read.items() if each.differs]
        found += [f"the data have changed: the {name} are not those of the stored run" for name in changed]
        mended = ("the data",) if info.get("diverged") else ()
        return [each for each in found if each not in choice.accepted and not each.startswith(mended)]

    if found := run.world.on_chief(differences):
        if jobs.current().script:
            raise ledger_of(run.options.folder).reject(run, identity, found)
        raise run.refusal(found)
