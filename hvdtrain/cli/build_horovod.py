"""`hvdtrain build-horovod`: compile Horovod against this environment's TensorFlow and MPI."""

import os
from functools import partial
from pathlib import Path

from platformdirs import user_log_path

from hvdtrain.cli.parser import Parser
from hvdtrain.errors import InputError
from hvdtrain.install.horovod import Build, build_horovod


def main(argv: list[str]) -> int:
    """Build and install Horovod."""
    parser = Parser(
        prog="hvdtrain build-horovod",
        description="Compile Horovod against this environment's TensorFlow and MPI, and install it. "
        "Run it again after changing either. MPICXX and CXX choose the MPI and the compiler.",
    )
    parser.add_argument("--nccl", action="store_true", help="exchange GPU tensors through NCCL")
    parser.add_argument(
        "--cuda-home", type=_path, metavar="DIR", help="the CUDA toolkit (default: that of nvcc on PATH)"
    )
    parser.add_argument(
        "--nccl-home",
        type=_path,
        metavar="DIR",
        help="NCCL's folder, with include/ and lib/ (default: the cuda extra's, else the system's)",
    )
    parser.add_argument(
        "--jobs",
        type=int,
        default=min(os.cpu_count() or 1, 4),
        metavar="N",
        help="compilers to run at once (default: %(default)s)",
    )
    parser.add_argument(
        "--log",
        type=_path,
        default=user_log_path("hvdtrain") / "build-horovod.log",
        metavar="FILE",
        help="where the build's output goes (default: %(default)s)",
    )
    args = parser.parse_args(argv)
    if args.jobs < 1:
        raise InputError(f"--jobs must be at least 1, not {args.jobs}.")
    if (args.cuda_home or args.nccl_home) and not args.nccl:
        raise InputError("--cuda-home and --nccl-home apply only with --nccl.")
    build_horovod(Build(**vars(args)), partial(print, flush=True))
    return 0


def _path(text: str) -> Path:
    return Path(text).expanduser().absolute()
