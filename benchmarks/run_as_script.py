"""The script that `benchmarks.scripts` gives to `hvdtrain run`."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.scripts import main

main()
