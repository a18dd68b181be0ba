"""Horovod's names: the collectives, the tape, the optimizer, `join` and the callbacks."""
