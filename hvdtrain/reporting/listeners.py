"""Who hears of a training run."""

from pathlib import Path

from hvdtrain.cluster import World
from hvdtrain.reporting.console import Console
from hvdtrain.reporting.tables import MetricFiles, SummaryCsv
from hvdtrain.reporting.tensorboard import TensorBoard
from hvdtrain.reporting.timeline import Timeline
from hvdtrain.training.records import Listener
from hvdtrain.training.settings import Settings


def listeners_for(world: World, settings: Settings) -> list[Listener]:
    """Collective. Only rank 0 gets any."""
    listeners: list[Listener] = []
    with world.agree():
        if world.is_chief:
            listeners += [MetricFiles(), TensorBoard(), Console(settings.progress)]
            if settings.summary_csv:
                listeners.append(SummaryCsv(Path(settings.summary_csv)))
            if settings.timeline:
                listeners.append(Timeline(Path(settings.timeline), world.hosts))
    return listeners
