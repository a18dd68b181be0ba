"""hvdtrain and its peers, in turn, on two test hosts with one core each.

    .venv/bin/pip install -r benchmarks/requirements.txt
    sudo .venv/bin/python -m benchmarks.peers [--models cifar-cnn alexnet] [--rounds 3]

Each round launches every contender once. A launch times the training step with no exchange, and then with
it on each link. Stop it at any time: the same command goes on.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

#: Yields a training step with no exchange, and then the step with it. Each waits for its result.
Steps = Iterator[Callable[[], object]]


@dataclass(frozen=True)
class Model:
    batch: int
    image_size: int
    classes: int
    #: The recipe's optimizer and its rate.
    optimizer: str
    rate: float
    #: The steps to time, and the gradient's size, which says how many of them a slow link can afford.
    steps: int
    megabytes: float


@dataclass(frozen=True)
class Contender:
    module: str
    function: str
    variant: str
    #: Roughly, of fp32's bytes.
    share: float


MODELS = {
    "cifar-cnn": Model(128, 32, 10, "adam", 1e-3, steps=20, megabytes=17),
    "alexnet": Model(32, 224, 1000, "sgd", 1e-4, steps=3, megabytes=250),
}
CONTENDERS = {
    "hvdtrain fp32": Contender("ours", "steps", "--compression=none", 1),
    "Horovod fp32": Contender("on_tensorflow", "horovod", "none", 1),
    "MultiWorkerMirroredStrategy": Contender("on_tensorflow", "mirrored", "", 1),
    "DDP fp32": Contender("on_pytorch", "steps", "", 1),
    "hvdtrain fp16": Contender("ours", "steps", "--compression=fp16", 0.5),
    "Horovod fp16": Contender("on_tensorflow", "horovod", "fp16", 0.5),
    "DDP fp16": Contender("on_pytorch", "steps", "fp16", 0.5),
    "hvdtrain -q 4": Contender("ours", "steps", "--quantization-bits=4", 0.13),
    "hvdtrain -q 1": Contender("ours", "steps", "--quantization-bits=1", 0.04),
    "DDP PowerSGD": Contender("on_pytorch", "steps", "powersgd", 0.01),
}
