"""Runs a script's `fit`, `evaluate` and `predict` on all ranks. Start reading at `hooks.py`."""
