"""Horovod's API: the collectives, the tape, the optimizer, `join` and the callbacks."""
