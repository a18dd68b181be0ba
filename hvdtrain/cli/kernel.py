"""`hvdtrain kernel install`: write a kernel spec that makes Jupyter start `hvdtrain run` as its kernel."""

import argparse
import os
import re
import sys
import tempfile

from hvdtrain.cli import run
from hvdtrain.cli.parser import Parser
from hvdtrain.errors import InputError
from hvdtrain.runner.kernel import Kernel
from hvdtrain.runner.notebook import require_the_extra


def main(argv: list[str]) -> int:
    parser = Parser(
        prog="hvdtrain kernel",
        usage="%(prog)s install (-np N | -H HOST:N,...) [flags]",
        description="Add a Jupyter kernel whose cells run as under `hvdtrain run`, with the same flags.",
        parents=[own := _own_flags()],
    )
    run.add_flags(parser)
    if argv[:1] != ["install"] and not {"-h", "--help"} & set(argv):
        parser.error("the one action is install, as in: hvdtrain kernel install -np 4")
    flags = parser.parse_args(argv[argv[0] == "install" :])
    if not run.launches(flags):
        parser.error("give the number of ranks with -np, or their hosts with -H or --hostfile")
    if not re.fullmatch(r"[a-z0-9][\w.-]*", flags.name, re.ASCII | re.IGNORECASE):
        parser.error(
            f"--name takes letters and digits, and after the first also . _ and -, not {flags.name!r}"
        )
    run.read_settings(flags)
    slots = run.read_slots(flags, is_kernel=True)
    require_the_extra("a Jupyter kernel")

    words = own.parse_known_args(argv[1:])[1]
    # Jupyter starts a kernel in its notebook's folder, so the hostfile needs an absolute path. It overrides
    # the user's own --hostfile because it comes later.
    words += ["--hostfile", os.path.abspath(flags.hostfile)] if flags.hostfile else []
    size = f"{slots.total()} rank{'s' * (slots.total() > 1)}" if all(slots.values()) else ", ".join(slots)
    title = flags.display_name or f"Python ({flags.name}, {size})"
    print(f'Installed the kernel "{title}" in {_install(flags, title, words)}')
    return 0


def _own_flags() -> Parser:
    parser = Parser(add_help=False)
    parser.add_argument(
        "--name",
        default="hvdtrain",
        help="the kernel's name; an existing kernel of that name is replaced (default: hvdtrain)",
    )
    parser.add_argument(
        "--display-name", "--display_name", metavar="TEXT", help="the title that Jupyter's menus show"
    )
    place = parser.add_mutually_exclusive_group()
    place.add_argument("--user", action="store_true", help="install for this user (the default)")
    place.add_argument("--prefix", metavar="DIR", help="install into DIR/share/jupyter")
    place.add_argument(
        *("--sys-prefix", "--sys_prefix"),
        action="store_const",
        const=sys.prefix,
        dest="prefix",
        help="install into this Python environment",
    )
    return parser


def _install(flags: argparse.Namespace, title: str, words: list[str]) -> str:
    """Install the kernel spec, and return its folder."""
    from ipykernel.kernelspec import write_kernel_spec
    from jupyter_client.kernelspec import KernelSpecManager

    command = [sys.executable, "-P", "-m", "hvdtrain", "run", *words, Kernel.FLAG, "{connection_file}"]
    with tempfile.TemporaryDirectory() as folder:
        staged = write_kernel_spec(os.path.join(folder, "kernel"), {"argv": command, "display_name": title})
        try:
            return KernelSpecManager().install_kernel_spec(
                staged, flags.name, user=not flags.prefix, prefix=flags.prefix
            )
        except OSError as error:
            raise InputError(
                f"cannot install the kernel: {error}. Name another place with --prefix"
            ) from None
