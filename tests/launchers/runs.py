"""Small training runs for the launcher tests, and what they leave behind."""

import csv
import json

import numpy as np
from PIL import Image

SMALL_RESNET = ("--depth", 8, "--image-size", 16, "--global-batch-size", 32)
DIGITS = ("--dataset", "digits", *SMALL_RESNET)


def write_images(folder):
    """Write 96 training and 9 validation images of three colours, the same ones each time."""
    random = np.random.RandomState(0)
    for split, count in (("train", 32), ("val", 3)):
        for channel, name in enumerate(("red", "green", "blue")):
            (folder / split / name).mkdir(parents=True)
            for index in range(count):
                pixels = random.randint(100, size=(16, 16, 3), dtype=np.uint8)
                pixels[..., channel] += 150
                Image.fromarray(pixels).save(folder / split / name / f"{index}.png")
    return folder


def summary(run):
    return json.loads((run / "summary.json").read_text())


def config(run):
    return json.loads((run / "config.json").read_text())


def steps(run):
    with (run / "metrics.csv").open() as file:
        return [int(row["step"]) for row in csv.DictReader(file)]


def has_checkpoint(run):
    return any(run.glob("checkpoints/step-*[0-9]"))


def succeeded(done):
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr
