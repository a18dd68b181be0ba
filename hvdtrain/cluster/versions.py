"""The versions that must be the same on every host."""

import platform
from importlib import metadata

import hvdtrain
from hvdtrain.cluster import library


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
