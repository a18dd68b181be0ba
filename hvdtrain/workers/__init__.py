"""Under `hvdtrain run` only rank 0 runs the script. The other ranks are its workers.

Rank 0 announces a call, and all ranks then run the same function, as they would under `distribute`. Start
reading at `calls.py`. `copies.py` keeps the workers' variables equal to the script's, `errands.py` has a
worker do something in the background, and `rows.py` carries a batch.
"""

from hvdtrain.workers.calls import Workers, serve
from hvdtrain.workers.copies import CannotSend

__all__ = ["CannotSend", "Workers", "serve"]
