"""Chooses the listeners that receive a training run's events."""

from collections.abc import Callable
from pathlib import Path
from typing import cast

from hvdtrain.cluster import World
from hvdtrain.reporting.console import Console
from hvdtrain.reporting.tables import MetricFiles, SummaryCsv
from hvdtrain.reporting.tensorboard import TensorBoard
from hvdtrain.reporting.timeline import Timeline
from hvdtrain.trainer.records import Listener
from hvdtrain.trainer.settings import Settings


class _All:
    """Passes each call on to every listener."""

    def __init__(self, listeners: list[Listener]) -> None:
        self._listeners = listeners

    def __getattr__(self, event: str) -> Callable[[object], None]:
        def tell(record: object) -> None:
            for listener in self._listeners:
                getattr(listener, event)(record)

        return tell


def listener_for(world: World, settings: Settings) -> Listener:
    """Return a command's listener. Collective. On ranks other than 0, it does nothing."""
    listeners: list[Listener] = []
    with world.raise_together():
        if world.is_chief:
            listeners += [MetricFiles(), TensorBoard(), Console(settings)]
            if settings.summary_csv:
                listeners.append(SummaryCsv(Path(settings.summary_csv)))
            if settings.timeline:
                listeners.append(Timeline(Path(settings.timeline), world.hosts))
    return cast(Listener, _All(listeners))


def script_listener(world: World) -> Listener:
    """Return a script's listener. It prints nothing, because Keras shows the progress itself."""
    return cast(Listener, _All([MetricFiles(), TensorBoard()] if world.is_chief else []))
