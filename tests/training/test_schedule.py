from dataclasses import replace

import pytest

from hvdtrain.recipe_client.position import RecipePosition, total_steps
from hvdtrain.recipe_client.schedule import batch_scale, learning_rate
from hvdtrain.trainer.settings import Settings
from hvdtrain.trainer.values import schedule as parse_schedule

GOYAL = Settings(learning_rate=0.1, epochs=90, warmup_epochs=5, lr_schedule="steps:30,60,80")


@pytest.mark.parametrize(
    ("epoch", "rate"), [(0, 0.1), (2.5, 1.65), (5, 3.2), (29.99, 3.2), (30, 0.32), (60, 0.032), (89, 0.0032)]
)
def test_goyals_ramp_and_drops_at_a_batch_of_8192(epoch, rate):
    assert learning_rate(GOYAL, batch_scale(GOYAL, 8192, 256), epoch) == pytest.approx(rate)


@pytest.mark.parametrize(
    ("schedule", "epochs", "done", "factor"),
    [
        ("steps:50%,75%", 182, 90.9, 1),
        ("Steps: 50%, 75%", 182, 91, 0.1),
        ("steps:50%,75%", 4, 3, 0.01),
        ("cosine", 10, 5, 0.5),
        ("exponential:0.94/2", 300, 5, 0.94**2),
    ],
)
def test_schedules(schedule, epochs, done, factor):
    settings = replace(GOYAL, lr_schedule=parse_schedule(schedule), epochs=epochs)
    assert learning_rate(settings, 1, done) == pytest.approx(0.1 * factor)


def test_scaling_rules():
    assert batch_scale(replace(GOYAL, optimizer="adam"), 1024, 256) == 2
    assert batch_scale(replace(GOYAL, lr_scaling="none"), 1024, 256) == 1
    assert learning_rate(GOYAL, batch_scale(GOYAL, 64, 256), 0) == 0.025


def test_total_steps_follow_a_changed_batch():
    position = RecipePosition(step=4, consumed=80)
    assert total_steps(position, Settings(epochs=2), 203, 33) == 4 + 4 + 7
    assert total_steps(position, Settings(epochs=2, max_steps=9), 203, 33) == 9
