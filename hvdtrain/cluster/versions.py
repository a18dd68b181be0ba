"""The versions that hvdtrain is tested with, and those that must be the same on every host."""

import platform
import re
import sys
from importlib import metadata

import hvdtrain
from hvdtrain.cluster import library

#: The latest release of each that the tests have run with.
NEWEST_TESTED = {"python": "3.13", "tensorflow": "2.22", "keras": "3.16"}
#: The versions of loaded packages that `sys.modules` may not show. Under `hvdtrain run`, the name `horovod`
#: there belongs to our replacement, even when the real Horovod is loaded too.
SHADOWED_VERSIONS: dict[str, str] = {}


def release(version: str) -> tuple[int, ...]:
    """The major and minor number of a version."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def installed(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def core_versions() -> dict[str, str]:
    """Return the versions that all ranks must share, without importing TensorFlow.

    Python's patch release is left out, because it may differ.
    """
    return {
        "hvdtrain version": hvdtrain.__version__,
        "Python version": ".".join(platform.python_version_tuple()[:2]),
        "NumPy version": installed("numpy"),
        "MPI library": library.describe(),
    }


def loaded_versions() -> dict[str, str]:
    """Return the versions that this process has loaded, to be recorded in the run folder."""
    names = [name for name in ("tensorflow", "keras", "numpy", "mpi4py") if name in sys.modules]
    loaded = {name: str(sys.modules[name].__version__) for name in names} | SHADOWED_VERSIONS
    if mpi := sys.modules.get("mpi4py.MPI"):
        loaded["mpi"] = mpi.Get_library_version().partition("\n")[0].partition(",")[0].strip("\0 ")
    return {"hvdtrain": hvdtrain.__version__, "python": platform.python_version(), **loaded}
