"""Sums of gradients over the ranks. Start reading at `gradients.py`."""
