"""Gradients that every rank can rebuild, and the checks that the rank scripts share."""

import hashlib

import numpy as np

# Split with a tail, empty, scalar, small, one block short of a stripe each, packed, large, and a tail.
SHAPES = [(700, 801), (0,), (), (3, 5), (1024,), (3, 3, 16, 16), (512, 512), (200, 1000), (1500,)]

# Relative squared error of one step's sum of Gaussian gradients, the early steps' feedback included.
TOLERANCE = {
    "none": 1e-12,
    "fp16": 2e-7,
    "bf16": 1e-5,
    "q1": 1.2,
    "q2": 0.6,
    "q4": 0.08,
    "q8": 3e-4,
    "q16": 5e-9,
}


def gradients(rank, step, shapes=SHAPES):
    rng = np.random.default_rng([rank, step])
    return [np.array(rng.standard_normal(shape, np.float32)) for shape in shapes]


def true_sum(size, steps, shapes=SHAPES):
    terms = [gradients(rank, step, shapes) for rank in range(size) for step in steps]
    return [np.sum(parts, axis=0, dtype=np.float64) for parts in zip(*terms, strict=True)]


def relative_error(found, expected):
    found, expected = (np.concatenate([np.ravel(x) for x in xs]).astype(float) for xs in (found, expected))
    return np.square(found - expected).sum() / np.square(expected).sum()


def assert_same_everywhere(world, steps):
    digest = hashlib.sha256(b"".join(np.asarray(x).tobytes() for sums in steps for x in sums)).hexdigest()
    assert len(set(world.allgather(digest))) == 1
