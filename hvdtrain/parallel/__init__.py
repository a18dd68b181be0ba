"""Data-parallel steps, for both the commands and scripts. Start reading at `replica.py`."""
