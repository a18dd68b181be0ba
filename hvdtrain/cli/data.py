"""`hvdtrain data`: check a data set, or fetch one."""

import argparse
import shlex
from pathlib import Path

from hvdtrain.cli.parser import Parser, given

_CLASSES_SHOWN = 20
_LIST_FLAGS = ("config_dir", "image_column", "label_column")


def main(argv: list[str]) -> int:
    parser = Parser(prog="hvdtrain data", description="Check a data set, or fetch one.")
    actions = parser.add_subparsers(required=True, metavar="check|fetch")
    check = actions.add_parser("check", help="report a folder's format, counts, classes and bad files")
    check.add_argument("data_dir", metavar="DIR", help="the folder that you would give as --data-dir")
    check.add_named(*_LIST_FLAGS)
    check.add_argument("--quick", action="store_true", help="build the index, but decode no images")
    check.add_argument(
        "--all-classes", action="store_true", help=f"list every class, not only the first {_CLASSES_SHOWN}"
    )
    check.set_defaults(action=_check)
    fetch = actions.add_parser("fetch", help="download a data set, for compute nodes that are offline")
    fetch.add_argument("dataset", choices=["cifar10"])
    fetch.add_argument(
        "folder", metavar="DIR", nargs="?", type=Path, help="where to put it (default: the cache)"
    )
    fetch.set_defaults(action=_fetch)
    arguments = parser.parse_args(argv)
    arguments.action(arguments)
    return 0


def _check(arguments: argparse.Namespace) -> None:
    import numpy as np

    from hvdtrain.cluster import World
    from hvdtrain.data import check_corrupt_share
    from hvdtrain.data.checking import bad_images
    from hvdtrain.data.opening import open_path, remarks
    from hvdtrain.data.readers.folder import ReadOptions
    from hvdtrain.reporting.terminal import printable

    data = open_path(World(), arguments.data_dir, ReadOptions(**given(arguments, _LIST_FLAGS)))
    splits = (data.train, data.val)
    print(f"Format:      {data.format}")
    print(f"Training:    {len(data.train):,} images")
    print(f"Validation:  {len(data.val):,} images" + ("" if len(data.val) else " (train with --val-split)"))
    print(f"Classes:     {len(data.classes):,}")
    print(f"Fingerprint: {data.fingerprint}")
    train, val = (np.bincount(examples.labels, minlength=len(data.classes)) for examples in splits)
    shown = data.classes if arguments.all_classes else data.classes[:_CLASSES_SHOWN]
    print(f"\n{'label':>6} {'training':>9} {'validation':>10}  class")
    for label, name in enumerate(shown):
        print(f"{label:>6} {train[label]:>9,} {val[label]:>10,}  {printable(name)}")
    if len(shown) < len(data.classes):
        print(f"and {len(data.classes) - len(shown):,} more; --all-classes lists them")
    print()
    for note in remarks(data):
        print(printable(note))
    if arguments.quick:
        return
    counts = [0, 0]
    for split, examples in enumerate(splits):
        for name, reason in bad_images(examples):
            print(printable(f"{name}: {reason}"))
            counts[split] += 1
    print(f"Bad files:   {sum(counts):,}", flush=True)
    for count, examples in zip(counts, splits, strict=True):
        check_corrupt_share(count, len(examples))


def _fetch(arguments: argparse.Namespace) -> None:
    from hvdtrain.data.download import fetch_cifar10

    path = fetch_cifar10(arguments.folder).absolute()
    print(f"CIFAR-10 is in {path}, and its checksum is right.")
    print(f"Train on it with: hvdtrain resnet --data-dir {shlex.quote(str(path.parent))}")
