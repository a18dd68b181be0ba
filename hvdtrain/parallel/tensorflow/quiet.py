"""Hide the lines that TensorFlow prints on every healthy start, and nothing else."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator

_NOISE = (
    "^$",
    "All log messages before absl::InitializeLog",
    "oneDNN custom operations are on",
    "This TensorFlow binary is optimized to use",
    "^To enable the following instructions",
    "Could not find cuda drivers on your machine",
    # These mean that there is no driver (303) or no device. Any other CUDA error is worth seeing.
    r"failed call to cuInit.*(\(303\)|CUDA_ERROR_NO_DEVICE)",
    "Unable to register cu(FFT|DNN|BLAS) factory",
    "computation placer already registered",
    "^=== Source Location Trace",
    r"^external/[^ ]*\.cc:[0-9]+$",
)


@contextlib.contextmanager
def without_startup_noise() -> Iterator[None]:
    """Filter this process's standard error, C++'s included, for the length of a block."""
    sys.stderr.flush()
    # The filter is a separate process, so that it still delivers the error message if TensorFlow crashes this
    # one. The empty trap makes it ignore a signal that is sent to the whole job.
    script = 'trap "" INT TERM USR1; exec grep --line-buffered -avE "$0"'
    grep = subprocess.Popen(["/bin/sh", "-c", script, "|".join(_NOISE)], stdin=subprocess.PIPE, stdout=2)
    assert grep.stdin is not None
    original = os.dup(2)
    os.dup2(grep.stdin.fileno(), 2)
    grep.stdin.close()
    try:
        yield
    finally:
        sys.stderr.flush()
        os.dup2(original, 2)
        os.close(original)
        # A child that was started in the block may hold the pipe open.
        with contextlib.suppress(subprocess.TimeoutExpired):
            grep.wait(timeout=2)
