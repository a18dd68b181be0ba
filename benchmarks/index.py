"""Time and memory to open a large data set on two ranks, at a tenth of ImageNet's size and at its full size.

    python -m benchmarks.index [--entries 1280000] [--formats map zip folders] [--scratch DIR]

The images are empty files or absent: opening a data set reads only a sample of them. The peer is
plain Python that splits each line of the map file into a (path, label) tuple.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

CLASSES = 1000


def entries(split: str, count: int):
    for number in range(count):
        label = number * CLASSES // count
        yield f"{split}/n{label:08}/n{label:08}_{number}.JPEG", label


def write_map(root: Path, split: str, count: int) -> None:
    with open(root / f"{split}_map.txt", "w") as file:
        file.writelines(f".../{name}\t{label}\n" for name, label in entries(split, count))


def write_zip(root: Path, split: str, count: int) -> None:
    with open(root / f"{split}_map.txt", "w") as file, zipfile.ZipFile(root / f"{split}.zip", "w") as archive:
        for name, label in entries(split, count):
            file.write(f".../{split}.zip@/{name}\t{label}\n")
            archive.writestr(name, b"")


def write_folders(root: Path, split: str, count: int) -> None:
    first = {}
    for name, label in entries(split, count):
        if label in first:
            os.link(first[label], f"{root}/{name}")  # Links, so that the disk needs no million inodes.
        else:
            first[label] = root / name
            first[label].parent.mkdir(parents=True)
            first[label].touch()


WRITERS = {"map": write_map, "zip": write_zip, "folders": write_folders}


def peak_megabytes() -> float:
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def measure(root: str) -> int:
    """Run on each rank: open the data and draw a batch late in an epoch."""
    from hvdtrain import cluster
    from hvdtrain.data import open_dataset
    from hvdtrain.data.sharding import training_shares

    def main(world: cluster.World) -> int:
        world.barrier()
        began = time.perf_counter()
        data = open_dataset(world, data_dir=root, dataset=None)
        count = len(data.train)
        position = dict(seed=0, epoch=50, consumed=count - 512, epoch_size=count)
        next(training_shares(count, rank=world.rank, size=world.size, global_batch=256, **position))
        world.require_same({"data": data.fingerprint})
        results = world.gather((time.perf_counter() - began, peak_megabytes()))
        if world.is_chief:
            print(json.dumps([max(column) for column in zip(*results, strict=True)]))
        return 0

    return cluster.run(main)


def peer(root: str) -> None:
    began = time.perf_counter()
    with open(f"{root}/train_map.txt") as file:
        listed = [(path, int(label)) for path, label in (line.split("\t") for line in file)]
    print(json.dumps([time.perf_counter() - began, peak_megabytes()]))
    assert listed


def run(*command: str, cache: Path) -> tuple[float, float]:
    environment = {**os.environ, "HVDTRAIN_CACHE_DIR": str(cache)}
    output = subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout
    return json.loads(output.splitlines()[-1])


def compare(kind: str, count: int, scratch: str | None) -> None:
    rows: dict[str, list[tuple[float, float]]] = {}
    for size in (count // 10, count):
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            root, cache = Path(folder, "data"), Path(folder, "cache")
            root.mkdir()
            WRITERS[kind](root, "train", size)
            WRITERS[kind](root, "val", max(CLASSES, size * 50 // 1280))
            time.sleep(2)  # An index of data that has only just changed is not cached.
            ranks = ("mpirun", "-np", "2", sys.executable, __file__, "--measure", str(root))
            for name in (f"{kind}, first time", f"{kind}, cached"):
                rows.setdefault(name, []).append(run(*ranks, cache=cache))
            if kind == "map":
                alone = (sys.executable, __file__, "--peer", str(root))
                rows.setdefault("peer: list of tuples", []).append(run(*alone, cache=cache))
    for name, ((small, _), (large, megabytes)) in rows.items():
        print(
            f"{name:<22}{small:>10.2f} s{large:>10.2f} s{large / small:>7.1f}{megabytes:>8.0f} MB", flush=True
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--entries", type=int, default=1_280_000)
    parser.add_argument("--formats", nargs="+", choices=WRITERS, default=list(WRITERS))
    parser.add_argument("--scratch", help="a folder on the file system to measure")
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    parser.add_argument("--peer", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        sys.exit(measure(arguments.measure))
    elif arguments.peer:
        peer(arguments.peer)
    else:
        print(f"{'':<22}{arguments.entries // 10:>12,}{arguments.entries:>12,}{'ratio':>7}{'peak':>11}")
        for kind in arguments.formats:
            compare(kind, arguments.entries, arguments.scratch)
