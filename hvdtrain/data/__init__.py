"""Data sets: one reader per format, one index of examples, and the batches that each rank takes."""

from hvdtrain.data.images import check_corrupt_share
from hvdtrain.data.index import Dataset, Examples
from hvdtrain.data.opening import DATASETS, open_dataset

__all__ = ["DATASETS", "Dataset", "Examples", "check_corrupt_share", "open_dataset"]
