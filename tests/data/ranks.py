"""Open each case's data on three ranks. Rank 2 has a folder of its own, as on another host."""

import json
import sys
from pathlib import Path

from hvdtrain import cluster
from hvdtrain.data import cache, open_dataset
from hvdtrain.errors import InputError


def main(world):
    builds, build = [], cache.read_folder
    cache.read_folder = lambda folder: builds.append(folder) or build(folder)
    results = {}
    for case, (shared, own) in json.loads(sys.argv[1]).items():
        builds.clear()
        try:
            data = open_dataset(world, data_dir=own if world.rank == 2 else shared, dataset=None)
            outcome = {"fingerprint": data.fingerprint, "first": data.train.name(0), "builds": len(builds)}
        except InputError as error:
            outcome = str(error)
        results[case] = world.gather(outcome)
    if world.is_chief:
        Path(sys.argv[2]).write_text(json.dumps(results))
    return 0


if __name__ == "__main__":
    sys.exit(cluster.run(main))
