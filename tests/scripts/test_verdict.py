"""The lines that say whether the ranks have helped."""

import pytest

from hvdtrain.exchange.formats import CODES, FP32
from hvdtrain.job.verdict import Ranks, Times, first_line, last_line
from hvdtrain.parallel.tensorflow.devices import Devices

CPU, GPU = Devices(None, False, 8), Devices("H100", True, 8)


def test_the_first_line_has_the_hardware_the_work_and_the_format():
    assert first_line(Ranks(8, 2, GPU, True), "the step", 0.987, CODES[4]) == (
        "8 ranks on 2 hosts (H100). 98% of the work of the step is shared, "
        "and gradients travel as 4-bit codes."
    )


@pytest.mark.parametrize(
    ("ranks", "times", "has_gained", "advice"),
    [
        (Ranks(4, 2, GPU, True), Times(shared=95), True, "add ranks"),
        (Ranks(4, 2, GPU, True), Times(shared=50, waiting_for_ranks=45), True, "use --compression auto"),
        (Ranks(4, 2, GPU, False), Times(shared=10, waiting_for_ranks=85), False, 'use compression="auto"'),
        (Ranks(4, 2, GPU, True), Times(shared=40, waiting_for_input=55), True, "make the input faster"),
        (Ranks(4, 2, CPU, True), Times(shared=1, waiting_for_input=90), False, "make the input faster"),
        (Ranks(4, 2, CPU, True), Times(shared=1, waiting_for_shared_input=90), True, "make the input faster"),
        (Ranks(4, 2, GPU, True), Times(unshared=95), False, "unshared work"),
        (Ranks(4, 2, CPU, True), Times(shared=1, calling=90), False, "larger batches or --scale-up"),
        (Ranks(4, 2, CPU, True), Times(shared=1, tracing=5), False, "the script's other code"),
        (Ranks(4, 1, CPU, True), Times(shared=95), True, "only divided the cores"),
        (Ranks(4, 2, CPU, True), Times(), False, "called none"),
    ],
)
def test_the_last_line_names_the_change_that_gains_most(ranks, times, has_gained, advice):
    line = last_line(ranks, times, 100.0, FP32)
    assert line.startswith("100.0 s: ") and advice in line.rpartition("%")[2]
    assert ("gained nothing from its 4 ranks" not in line) == has_gained
