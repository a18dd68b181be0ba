"""What `import horovod` gives under `hvdtrain run`: a package whose modules hold hvdtrain's names."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

#: The release of Horovod whose names this package provides.
__version__ = "0.28.1"
__path__: list[str] = []

#: Each of these has the same name in `horovod` and in `hvdtrain`.
_MODULES = (
    *("tensorflow", "tensorflow.compression", "tensorflow.functions", "tensorflow.mpi_ops"),
    *("tensorflow.sync_batch_norm", "tensorflow.keras", "tensorflow.keras.callbacks"),
    *("keras", "keras.callbacks"),
)


class _Importer:
    """Finds and fills the modules within this package."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package, _, rest = name.partition(".")
        # While the engine loads the real Horovod, that package replaces this one in `sys.modules`.
        if package != "horovod" or not rest or getattr(sys.modules.get(package), "__file__", "") != __file__:
            return None
        if rest not in _MODULES:
            # With no `name`, Python shows this message for `from horovod import torch` too.
            raise ModuleNotFoundError(_lacks(name))
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Return None, so that Python creates an ordinary module."""

    def exec_module(self, module: ModuleType) -> None:
        from hvdtrain.runner.horovod_idioms import accept_horovods_idioms

        ours = importlib.import_module(module.__name__.replace("horovod", "hvdtrain", 1))
        for name, value in vars(ours).items():
            if not name.startswith("_") or name in ("__all__", "__getattr__", "__doc__"):
                setattr(module, name, value)
        accept_horovods_idioms()


def run(*args: Any, **kwargs: Any) -> NoReturn:
    raise NotImplementedError(
        "hvdtrain does not support horovod.run. The ranks have started already, so call the function itself"
    )


def _lacks(name: str) -> str:
    return (
        f"hvdtrain does not support {name}. Under `hvdtrain run` it stands in for horovod.tensorflow, "
        "horovod.tensorflow.keras and horovod.keras. See docs/horovod.md for what to use instead"
    )


if __name__ == "horovod":
    sys.meta_path.insert(0, _Importer())
