"""Fetching CIFAR-10."""

import logging
import os
from pathlib import Path

from hvdtrain.data.cache import cache_dir
from hvdtrain.errors import InputError
from hvdtrain.locks import lock
from hvdtrain.masking import masked

log = logging.getLogger(__name__)

URL = "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz"
MD5 = "c32a1d4ab5d03f1284b67883e8d87530"
ARCHIVE = "cifar-10-binary.tar.gz"
#: Seconds to wait for a connection, and then for more bytes.
TIMEOUT = (4, 30)


def fetch_cifar10(folder: Path | None = None, *, bar: bool = True) -> Path:
    """Return the checked archive in `folder`, by default the cache, after downloading it if need be."""
    import pooch
    import requests

    folder = folder or cache_dir() / "cifar10"
    path = folder / ARCHIVE
    url = os.environ.get("HVDTRAIN_CIFAR10_URL") or URL

    def is_there() -> bool:
        return path.is_file() and pooch.file_hash(str(path), "md5") == MD5

    try:
        if is_there():  # Before the lock, so that a read-only copy serves.
            return path
        folder.mkdir(parents=True, exist_ok=True)
        with lock(folder / f".{ARCHIVE}.lock"):
            if not is_there():
                log.info("Downloading CIFAR-10 to %s", folder)
                pooch.get_logger().setLevel(logging.WARNING)
                downloader = pooch.HTTPDownloader(progressbar=bar, timeout=TIMEOUT)
                pooch.retrieve(url, f"md5:{MD5}", ARCHIVE, folder, downloader=downloader)
    except requests.RequestException as error:
        reasons = {
            requests.Timeout: "no answer",
            requests.exceptions.SSLError: "the server's certificate is not trusted",
            requests.ConnectionError: "no connection",
            requests.exceptions.ChunkedEncodingError: "the connection broke",
        }
        reason = next((text for kind, text in reasons.items() if isinstance(error, kind)), str(error))
        if error.response is not None:
            reason = f"HTTP {error.response.status_code}"
        raise InputError(_no_download(url, reason, folder)) from error
    except ValueError as error:
        raise InputError(_no_download(url, "what arrived has the wrong checksum", folder)) from error
    except OSError as error:
        raise InputError(
            f"Cannot keep CIFAR-10 in {folder}: {error.strerror}. "
            "Set HVDTRAIN_CACHE_DIR to a writable folder, or give --data-dir."
        ) from error
    return path


def _no_download(url: str, reason: str, folder: Path) -> str:
    return (
        f"Cannot download CIFAR-10 from {masked(url)} ({masked(reason)}). To supply it, do one of these:\n"
        "  where there is a network, run `hvdtrain data fetch cifar10 DIR`, then give --data-dir DIR\n"
        f"  copy {ARCHIVE} into {folder}\n"
        "  set HVDTRAIN_CIFAR10_URL to a mirror of that file\n"
        "To try hvdtrain with no download, give --dataset digits."
    )
