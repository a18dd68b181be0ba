"""The changes that Horovod 0.28.1 (2023) needs for today's TensorFlow, compilers, Python and MPI."""

from pathlib import Path
from typing import NamedTuple


class Patch(NamedTuple):
    """Replace `old`, which must occur exactly once in `file`, with `new`."""

    file: str
    old: str
    new: str


PATCHES = (
    # This file holds only XLA ops for GPUs, and includes headers that TensorFlow has since removed.
    Patch(
        "horovod/tensorflow/CMakeLists.txt",
        'list(APPEND TF_SOURCES "${PROJECT_SOURCE_DIR}/horovod/tensorflow/xla_mpi_ops.cc")\n',
        "",
    ),
    # For GPUs: TensorFlow no longer exports AsGpuStreamValue, and has moved the stream's header.
    Patch(
        "horovod/tensorflow/mpi_ops.cc",
        "namespace stream_executor {\nnamespace gpu {\nGpuStreamHandle AsGpuStreamValue(Stream* stream);\n",
        '#include "xla/stream_executor/stream.h"\n'
        "namespace stream_executor {\nnamespace gpu {\n"
        "static GpuStreamHandle AsGpuStreamValue(Stream* stream) {\n"
        "  return static_cast<GpuStreamHandle>(stream->platform_specific_handle().stream);\n"
        "}\n",
    ),
    Patch("horovod/tensorflow/mpi_ops.cc", '#include "tensorflow/compiler/xla/stream_executor/stream.h"', ""),
    # The headers of current CUDA and NCCL need a newer standard than C++11.
    Patch("horovod/common/ops/cuda/CMakeLists.txt", "CMAKE_CUDA_STANDARD 11", "CMAKE_CUDA_STANDARD 17"),
    # Horovod's old copy of CMake's FindCUDAToolkit does not know the layout of conda's toolkit.
    Patch("CMakeLists.txt", '"${PROJECT_SOURCE_DIR}/cmake/upstream/"', ""),
    # By default, CMake prefers a static NCCL anywhere on the system to the shared one that was named.
    Patch(
        "cmake/Modules/FindNCCL.cmake",
        "find_path(NCCL_INCLUDE_DIR\n",
        "if(DEFINED ENV{NCCL_LIBRARY})\n"
        '    set(NCCL_LIBRARY "$ENV{NCCL_LIBRARY}" CACHE FILEPATH "")\n'
        '    set(NCCL_INCLUDE_DIR "${HOROVOD_NCCL_INCLUDE}" CACHE PATH "")\n'
        "endif()\n"
        "find_path(NCCL_INCLUDE_DIR\n",
    ),
    # gcc 13 no longer brings these headers in through others (Horovod's pull request 3957).
    Patch("CMakeLists.txt", "-fPIC -Wall", "-fPIC -include cstdint -include stdexcept -include string"),
    # Debug information for TensorFlow's headers slows the build and makes the library much larger.
    Patch("CMakeLists.txt", '"-O2" "-O3" CMAKE_CXX_FLAGS', '"-O2 -g" "-O3" CMAKE_CXX_FLAGS'),
    # By default, CMake may pick a different MPI from the one that mpi4py loads.
    Patch(
        "CMakeLists.txt",
        "    find_package(MPI ${MPI_REQUIRED})",
        '    set(MPI_CXX_COMPILER "$ENV{MPICXX}" CACHE FILEPATH "")\n'
        '    set(MPI_CXX_SKIP_MPICXX ON CACHE BOOL "")\n'
        "    find_package(MPI ${MPI_REQUIRED})",
    ),
    # Python 3.12 has no distutils.
    Patch(
        "horovod/runner/js_run.py",
        "from distutils.spawn import find_executable",
        "from shutil import which as find_executable",
    ),
    # Open MPI 5 rejects the single-dash spelling. Open MPI 4 and MPICH take both.
    Patch(
        "horovod/runner/mpi_run.py",
        "['-bind-to none', '-map-by slot']",
        "['--bind-to none', '--map-by slot']",
    ),
    # MPICH's mpirun calls itself HYDRA, and says MPICH only if its configure line happens to.
    Patch("horovod/runner/mpi_run.py", "'MPICH' in output", "'MPICH' in output or 'HYDRA' in output"),
    # A shell that stays between horovodrun and mpirun dies of USR1 instead of passing it on.
    Patch("horovod/runner/mpi_run.py", "'-c', mpirun_command]", "'-c', 'exec ' + mpirun_command]"),
    # This build always has MPI. Checking for it would import TensorFlow, with its log noise, at every launch.
    Patch("horovod/runner/launch.py", "        if mpi_built(verbose=verbose):", "        if True:"),
    # argparse takes the command's own flags, such as --timeline, for ambiguous abbreviations of horovodrun's.
    Patch("horovod/runner/launch.py", "ArgumentParser(", "ArgumentParser(allow_abbrev=False, "),
    # exec skips Python's clean-up, so every job on several hosts would end in a warning of leaked semaphores.
    Patch(
        "horovod/runner/mpi_run.py",
        "        os.execve(",
        "        import multiprocessing.util\n"
        "        multiprocessing.util._run_finalizers(0)\n"
        "        os.execve(",
    ),
    # A comment or a blank line in a hostfile crashes horovodrun.
    Patch(
        "horovod/runner/common/util/hosts.py",
        "            line = line.rstrip()\n",
        "            line = line.partition('#')[0].strip()\n"
        "            if not line:\n"
        "                continue\n",
    ),
)


def apply_patches(source: Path) -> None:
    """Patch an unpacked copy of the release in place."""
    for patch in PATCHES:
        path = source / patch.file
        text = path.read_text(encoding="utf-8")
        if text.count(patch.old) != 1:
            raise ValueError(f"{patch.file} does not hold {patch.old!r} exactly once")
        path.write_text(text.replace(patch.old, patch.new), encoding="utf-8")
