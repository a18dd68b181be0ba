"""Tells whether anything has given Python's `random` a seed, which it does not record."""

import copy
import random

#: Python's generator renews its state after each block of 624 draws. The search covers this many blocks.
_MOST_BLOCKS = 20_000


def has_led_to_pythons_state(generator: random.Random) -> bool:
    """Whether drawing from `generator` reaches the current state of `random`. If so, advance it there."""
    words, follower = random.getstate()[1][:-1], copy.copy(generator)
    for _ in range(_MOST_BLOCKS):
        if follower.getstate()[1][:-1] == words:
            generator.setstate(follower.getstate())
            return True
        follower.getrandbits(32 * len(words))
    return False
