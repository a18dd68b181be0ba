"""`hvdtrain build-horovod`: compile Horovod against this environment's TensorFlow and MPI."""

from functools import partial

from hvdtrain.cli.parser import Parser, options_from
from hvdtrain.errors import InputError
from hvdtrain.install.horovod import Build, build_horovod


def main(argv: list[str]) -> int:
    parser = Parser(
        prog="hvdtrain build-horovod",
        description="Compile Horovod against this environment's TensorFlow and MPI, and install it. "
        "Run it again after changing either. MPICXX and CXX choose the MPI and the compiler.",
    )
    parser.add_options(Build)
    build = options_from(parser.parse_args(argv), Build)
    if (build.cuda_home or build.nccl_home) and not build.nccl:
        raise InputError("--cuda-home and --nccl-home apply only with --nccl.")
    build_horovod(build, partial(print, flush=True))
    return 0
