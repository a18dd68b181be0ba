"""The modules that a script under `hvdtrain run` imports in place of the installed ones of the same name."""

import os
import sys


def put_on_path() -> None:
    """Put this folder right after the script's own. Unlike an import hook, it reaches spawned children."""
    sys.path.insert(0 if sys.flags.safe_path else 1, os.path.dirname(__file__))
