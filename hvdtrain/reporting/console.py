"""A command's console output: the banner, a progress bar or periodic lines, and each evaluation."""

import logging
import math
import statistics
import sys
import time
from collections import defaultdict
from typing import Any

from tqdm import tqdm

from hvdtrain.exchange.formats import FORMATS
from hvdtrain.reporting.logs import discard
from hvdtrain.reporting.terminal import terminal_width
from hvdtrain.trainer.records import Evaluation, Listener, Started, Step, TimeSpent
from hvdtrain.trainer.settings import Settings, flag

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 30
#: A rank is a straggler if its working time exceeds the others' median by both this factor and this many
#: seconds.
_STRAGGLER, _STRAGGLER_SECONDS = 1.15, 5.0


def size(count: float) -> str:
    return str(tqdm.format_sizeof(count, "B")) if count else "0B"


def _many(count: int, thing: str) -> str:
    return f"{count:,} {thing}{'s' * (count != 1)}"


def banner(config: dict[str, Any]) -> list[str]:
    settings, data, ranks = config["settings"], config["data"], config["world_size"]
    depth = f"-{settings['depth']}" if settings["depth"] else ""
    exchange = f"{FORMATS[config['compression']].label}, {config['engine']} engine, {settings['strategy']}"
    if settings["strategy"] == "partial":
        exchange += f" in {_many(settings['partitions'], 'part')} with staleness {settings['staleness']}"
        exchange += " and stand-ins" * settings["stand_in"]
    elif settings["strategy"] == "local":
        exchange += f" for {_many(settings['local_steps'], 'step')} with staleness {settings['staleness']}"
    rate = f"{config['scaled_learning_rate']:.4g}"
    if config["scaled_learning_rate"] != settings["learning_rate"]:
        rate += f" ({settings['lr_scaling']} scaling of {settings['learning_rate']:g})"
    parameters = f"{config['parameters']:,} parameters"
    if settings["freeze"]:
        parameters += f" of which {config['trained_parameters']:,} train"
    rows = {
        "model": f"{config['recipe']}{depth}, {parameters}, {settings['precision']}"
        + ", compiled by XLA" * bool(settings["xla"]),
        "data": f"{data['format']}: {data['train_examples']:,} training and {data['val_examples']:,} "
        f"validation images, {len(data['classes']):,} classes",
        "ranks": f"{ranks} on {_many(len(set(config['hosts'])), 'host')}; rank 0 has {config['devices'][0]}",
        "exchange": exchange if ranks > 1 else "none, as there is one rank",
        "training": f"{_many(settings['epochs'], 'epoch')}, global batch {config['global_batch_size']:,}, "
        f"{settings['optimizer']} at rate {rate}",
        "output": settings["output_dir"],
    }
    return [
        f"hvdtrain {config['versions']['hvdtrain']}",
        *(f"  {name:<9}{text}" for name, text in rows.items()),
    ]


def describe_time(ranks: list[TimeSpent], engine: str) -> str | None:
    parts = {
        "computing": sum(rank.compute_seconds for rank in ranks),
        "waiting for the exchange": sum(rank.exchange_seconds for rank in ranks),
        "waiting for input": sum(rank.input_seconds for rank in ranks),
    }
    if engine == "nccl":  # The exchange is a part of the device's program, and the host cannot time it.
        parts = {
            "computing and exchanging": parts["computing"],
            "waiting for input": parts["waiting for input"],
        }
    if not (total := sum(parts.values())):
        return None
    return ", ".join(f"{seconds / total:.0%} {name}" for name, seconds in parts.items())


class Stragglers:
    """Finds a slow rank. It adds up the times over epochs, because one short epoch is mostly noise."""

    def __init__(self, cure: str) -> None:
        self._advice = f". {cure} would give it fewer examples" if cure else ""
        self._busy: dict[tuple[int, str], float] = defaultdict(float)

    def find(self, ranks: list[TimeSpent]) -> str | None:
        for each in ranks:
            self._busy[each.rank, each.host] += each.compute_seconds + each.input_seconds
        *others, ((rank, host), longest) = sorted(self._busy.items(), key=lambda item: item[1])
        usual = statistics.median(busy for _, busy in others) if others else 0
        if not usual or longest < max(_STRAGGLER * usual, usual + _STRAGGLER_SECONDS):
            return None
        self._busy.clear()
        return f"rank {rank} on {host} is a straggler, {longest / usual - 1:.0%} slower{self._advice}"


class Console(Listener):
    def __init__(self, settings: Settings) -> None:
        progress, self._how_to_resume = settings.progress, settings.how_to_resume
        self._stragglers = Stragglers("" if settings.balance else "--balance")
        self._width = terminal_width() if progress in ("auto", "bar") else None
        self._mode = progress if progress != "auto" else "bar" if self._width else "lines"
        self._bar: tqdm | None = None
        self._recent: list[Step] = []
        self._next_line = 0.0
        self._time: str | None = None

    def started(self, run: Started) -> None:
        self._run = run
        for line in banner(run.config):
            log.info(line)

    def stepped(self, step: Step) -> None:
        if self._mode == "bar":
            try:
                self._show_bar(step)
            except OSError:
                discard(sys.stdout)
                self._mode = "none"
        self._recent.append(step)
        if time.monotonic() >= self._next_line:
            self._next_line = time.monotonic() + _SECONDS_BETWEEN_LINES
            self._show_line(step)

    def timed(self, ranks: list[TimeSpent]) -> None:
        self._time = describe_time(ranks, self._run.config["engine"])
        if straggler := self._stragglers.find(ranks):
            log.info("  %s", straggler)

    def evaluated(self, evaluation: Evaluation) -> None:
        scores = evaluation.scores
        log.info(
            f"epoch {round(evaluation.epoch, 2):g}/{self._run.config['settings']['epochs']}  "
            f"step {evaluation.step}  loss {scores['train_loss']:.4f}  "
            f"val loss {scores['val_loss']:.4f}  "
            f"top-1 {scores['val_accuracy']:.2%}  top-5 {scores['val_top5_accuracy']:.2%}"
        )
        if self._time:
            log.log(logging.INFO if self._mode == "lines" else logging.DEBUG, "  time: %s", self._time)
            self._time = None

    def ended(self, summary: dict[str, Any]) -> None:
        if self._bar is not None:
            try:
                self._bar.close()
            except OSError:
                discard(sys.stdout)
        if summary["status"] == "interrupted":
            log.info("interrupted, and saved at step %d. The %s.", summary["steps"], self._how_to_resume)
            return
        how = "finished" if summary["status"] == "complete" else f"met {flag(summary['stop_reason'])}"
        log.info(
            f"{how} after {_many(summary['steps'], 'step')} in {tqdm.format_interval(summary['seconds'])} "
            f"({summary['images_per_second']:,.0f} images/s, {size(summary['bytes_sent'])} sent by rank 0)"
        )
        if summary["skipped_steps"] or summary["corrupt_images"]:
            steps, images = _many(summary["skipped_steps"], "step"), _many(summary["corrupt_images"], "read")
            log.info("skipped %s with non-finite gradients, and %s of corrupt images", steps, images)
        model = self._run.folder.path / summary["model_file"]
        log.info(
            f"validation accuracy {summary['val_accuracy']:.2%} "
            f"on {_many(summary['val_examples'], 'image')}; the model is {model}"
        )

    def _show_bar(self, step: Step) -> None:
        if self._bar is None:
            # Made after the first step, whose tracing would spoil the estimate of the time left.
            layout = "{desc} {percentage:3.0f}%|{bar}| {n}/{total} {remaining} left{postfix}"
            options = {"ncols": self._width or 80, "bar_format": layout, "mininterval": 0.3, "leave": False}
            options["nrows"] = 24  # A rank's pseudo-terminal has no rows, and tqdm would hide the bar.
            self._bar = tqdm(total=self._run.total_steps, initial=step.step - 1, file=sys.stdout, **options)
        self._bar.set_description_str(f"epoch {step.epoch}", refresh=False)
        self._bar.set_postfix_str(
            f"loss {step.scores['loss']:.3f}, {step.images_per_second:,.0f} img/s", refresh=False
        )
        self._bar.update()

    def _show_line(self, step: Step) -> None:
        recent, self._recent = self._recent, []
        seconds = sum(each.step_seconds for each in recent)
        images = sum(each.images_per_second * each.step_seconds for each in recent)
        text = f"step {step.step}/{self._run.total_steps}  epoch {step.epoch}  "
        if scored := [each.scores for each in recent if math.isfinite(each.scores["loss"])]:
            text += f"loss {statistics.fmean(each['loss'] for each in scored):.4f}  "
            text += f"accuracy {statistics.fmean(each['accuracy'] for each in scored):.2%}  "
        text += f"rate {step.learning_rate:.4g}"
        if self._run.total_steps and step.step > self._run.step + 1:
            left = tqdm.format_interval((self._run.total_steps - step.step) * seconds / len(recent))
            text += f"  {images / seconds:,.0f} images/s  {left} left"
        log.log(logging.INFO if self._mode == "lines" else logging.DEBUG, text)
