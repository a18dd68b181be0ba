"""The ways to share a step among the ranks, and how one is chosen. Start reading at `plan.py`."""
