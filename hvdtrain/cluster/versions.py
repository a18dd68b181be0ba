"""The versions that hvdtrain is tested with, and those that must be the same on every host."""

import platform
import re
import sys
from importlib import metadata

import hvdtrain
from hvdtrain.cluster import library

#: The latest release of each that the tests have run with.
NEWEST_TESTED = {"python": "3.13", "tensorflow": "2.22", "keras": "3.16"}
#: The versions of the loaded packages whose name in `sys.modules` may belong to a stand-in.
LOADED_ASIDE: dict[str, str] = {}


def release(version: str) -> tuple[int, ...]:
    """The major and minor number of a version."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def installed(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def core_versions() -> dict[str, str]:
    """Return what is known without importing TensorFlow. A Python patch release is no difference."""
    return {
        "hvdtrain version": hvdtrain.__version__,
        "Python version": ".".join(platform.python_version_tuple()[:2]),
        "NumPy version": installed("numpy"),
        "MPI library": library.describe(),
    }


def loaded_versions() -> dict[str, str]:
    """For a run's record."""
    names = [name for name in ("tensorflow", "keras", "numpy", "mpi4py") if name in sys.modules]
    loaded = {name: str(sys.modules[name].__version__) for name in names} | LOADED_ASIDE
    if mpi := sys.modules.get("mpi4py.MPI"):
        loaded["mpi"] = mpi.Get_library_version().partition("\n")[0].partition(",")[0].strip("\0 ")
    return {"hvdtrain": hvdtrain.__version__, "python": platform.python_version(), **loaded}
