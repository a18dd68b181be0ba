"""The stored format, atomic writes and the run folder's lock. Nothing here needs TensorFlow."""

from hvdtrain.checkpoint.ranks import Checkpoints, State
from hvdtrain.checkpoint.run_folder import RunFolder
from hvdtrain.checkpoint.store import Checkpoint, Store

__all__ = ["Checkpoint", "Checkpoints", "RunFolder", "State", "Store"]
