"""The one training loop, under the commands and scripts alike. Start reading at `loop.py`."""
