"""Every training setting, declared once. The command line and the TOML file are derived from this."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from hvdtrain.errors import InputError
from hvdtrain.exchange.formats import CODES, FORMATS, WireFormat
from hvdtrain.trainer import values

#: The default learning rate when the user chooses an optimizer other than the recipe's own.
USUAL_RATES = {
    "sgd": 0.1,
    "momentum": 0.01,
    "nesterov": 0.01,
    "adam": 1e-3,
    "adamw": 1e-3,
    "adadelta": 1.0,
    "adagrad": 0.05,
    "ftrl": 0.05,
    "rmsprop": 1e-3,
}
_PLAIN_OPTIMIZERS = {"sgd", "momentum", "nesterov"}
FTRL_NEEDS_ALLREDUCE = (
    "Ftrl computes the weights anew from one rank's sums, which erases the others' part when the replicas "
    "are averaged: use the strategy allreduce, or another optimizer"
)
#: With fewer examples than this on a rank, its own batch-norm statistics are too noisy to train with.
FEW_ROWS = 8
_count = values.integer(1)
STRATEGY_SETTINGS = {
    "allreduce": (),
    "partial": ("partitions", "staleness", "stand_in", "average_every"),
    "local": ("local_steps", "staleness", "outer_momentum"),
}


def setting(
    default: Any,
    parse: Callable[[str], Any],
    metavar: str,
    help: str,
    *,
    fixed: bool = False,
    local: bool = False,
    short: str | None = None,
    bare: str | None = None,
    section: str | None = None,
) -> Any:
    """Declare a setting.

    A `fixed` one cannot change when a run resumes. A `local` one may differ between hosts.
    `bare` is the value of the flag given alone, and `section` starts a heading in the help.
    """
    details = {"parse": parse, "metavar": metavar, "help": help, "fixed": fixed, "local": local}
    return field(default=default, metadata={**details, "short": short, "bare": bare, "section": section})


def switch(help: str, default: bool | None = False, **options: Any) -> Any:
    """Declare an on/off setting. A `default` of None means that hvdtrain chooses, unless the user does."""
    return setting(default, values.switch, "", help, **options)


def flag(name: str, value: object = "") -> str:
    """Format a setting as a flag, such as `--local-steps 8`."""
    return f"--{name.replace('_', '-')} {'' if value is True else value}".strip()


def keyword(name: str, value: object = "") -> str:
    """Format a setting as a script's keyword argument, such as `local_steps=8`."""
    return name if value == "" else f"{name}={value!r}".replace("'", '"')


# fmt: off
@dataclass(frozen=True, kw_only=True)
class Settings:
    data_dir: str | None = setting(
        None, values.path, "DIR", "the folder with your data; its format is detected from its layout",
        local=True, section="data")
    dataset: str | None = setting(
        None, values.one_of("cifar10", "digits", "synthetic"), "NAME",
        "a built-in data set: cifar10 (used when no data is named), digits or synthetic")
    config_dir: str | None = setting(
        None, values.path, "DIR",
        "the folder with the files that list the images and their labels, if they are not with the data",
        local=True)
    image_column: str | None = setting(
        None, values.column, "NAME",
        "the column of a table that names the images: its title, or its number from 1")
    label_column: str | None = setting(
        None, values.column, "NAME", "the column that holds the labels: a title, or a number from 1")
    num_classes: int | None = setting(
        None, values.integer(2, 1_000_000), "N", "train on the first N classes only", fixed=True)
    val_split: float | None = setting(
        None, values.share, "X", "hold out this share of the training set for validation", fixed=True)
    image_size: int = setting(
        32, values.integer(1, 4096), "N", "the width and height of the model's input, in pixels", fixed=True)

    depth: int | None = setting(
        None, values.integer(1, 2000), "N", "the number of layers", fixed=True, section="model")
    dropout: float | None = setting(None, values.below_one, "X", "the dropout rate", fixed=True)
    init_from: str | None = setting(
        None, values.path, "MODEL", "start from the weights of a .keras file or a run folder", local=True)
    freeze: bool = switch("with --init-from: train only the last layer", fixed=True)
    precision: str = setting(
        "float32", values.one_of("float32", "mixed_float16", "mixed_bfloat16"), "NAME",
        "float32, mixed_float16 or mixed_bfloat16")
    xla: bool | None = switch(
        "compile the step with XLA; this is the default on a GPU, and is slower on a CPU", None)
    sync_batch_norm: bool | None = switch(
        "compute batch-norm statistics over all ranks' examples; this is the default when each rank has "
        "fewer than 8 examples in a forward pass", None, fixed=True)

    epochs: int = setting(10, _count, "N", "the number of epochs to train for", section="length of the run")
    epoch_size: int | None = setting(
        None, _count, "N", "examples per epoch, if not the whole training set", fixed=True)
    max_steps: int | None = setting(
        None, _count, "N", "stop after this many steps in total, including those before a resume")
    time_limit: float | None = setting(
        None, values.duration, "TIME",
        "stop after this much training time in total, including the time before a resume: 90 (seconds), "
        "15m, 2h or 1:30:00")
    target_accuracy: float | None = setting(
        None, values.accuracy, "X", "stop once the validation accuracy reaches X")
    eval_every: int | None = setting(
        None, _count, "STEPS", "evaluate this often, as well as after each epoch")

    batch_size: int | None = setting(
        None, values.integer(1, 2**20), "N",
        "examples per rank in each forward pass, so more ranks make a larger global batch",
        section="optimization")
    global_batch_size: int | None = setting(
        None, values.integer(1, 2**24), "N", "examples per step, in total over all ranks")
    accumulate: int = setting(
        1, _count, "N", "add up the gradients of this many forward and backward passes in each step")
    balance: bool = switch("give each rank a slice of the global batch in proportion to its measured speed")
    optimizer: str = setting(
        "momentum", values.one_of(*USUAL_RATES), "NAME", ", ".join(USUAL_RATES), fixed=True)
    learning_rate: float = setting(
        0.01, values.positive, "X",
        "the learning rate at the recipe's reference batch size, before --lr-scaling", fixed=True)
    lr_scaling: str | None = setting(
        None, values.one_of("linear", "sqrt", "none"), "RULE",
        "how the learning rate grows with the global batch: linear, sqrt (the default for adaptive "
        "optimizers) or none", fixed=True)
    warmup_epochs: float = setting(
        5.0, values.non_negative, "X", "raise the learning rate to its scaled value over this many epochs",
        fixed=True)
    lr_schedule: str = setting(
        "constant", values.schedule, "RULE",
        "how the learning rate decays: constant; cosine; steps:30,60,80 or steps:50%,75%, which divide it "
        "by 10 at those epochs; or exponential:0.94/2, which multiplies it by 0.94 every 2 epochs",
        fixed=True)
    momentum: float = setting(
        0.9, values.below_one, "X", "the momentum, for --optimizer momentum or nesterov", fixed=True)
    weight_decay: float = setting(
        0.0, values.non_negative, "X", "add X times each weight to its gradient (decoupled under adamw)",
        fixed=True)
    label_smoothing: float = setting(
        0.0, values.below_one, "X", "spread this share of each label over all classes", fixed=True)
    seed: int = setting(
        0, values.integer(0, 2**31 - 1), "N",
        "the random seed for the weights, data order, augmentation and dropout", fixed=True)
    deterministic: bool = switch("use only TensorFlow kernels that give repeatable results")

    compression: str = setting(
        "none", values.one_of("none", "fp16", "bf16", "rotated", "auto"), "NAME",
        "how to compress gradients: none, fp16, bf16, rotated (1 bit per value, and trains better than "
        "-q 1), or auto, which measures the network and then chooses", section="gradient exchange")
    quantization_bits: int = setting(
        32, values.bits, "BITS",
        "quantize gradients to 1, 2, 4, 8 or 16 bits, with error feedback; 32 means no quantization",
        short="-q")
    distributed_after: int = setting(
        0, values.integer(0), "N", "do not compress gradients for the first N examples")
    engine: str = setting(
        "auto", values.one_of("auto", "mpi", "nccl", "horovod"), "NAME",
        "the library that exchanges the gradients: mpi, nccl or horovod; auto chooses nccl if every rank "
        "has its own GPU, and mpi otherwise")
    strategy: str = setting(
        "allreduce", values.one_of(*STRATEGY_SETTINGS), "NAME",
        "allreduce sums the whole gradient at every step; partial sums one part of it per step; local lets "
        "each rank train by itself, and averages the changes of the weights", fixed=True)
    partitions: int = setting(
        4, values.integer(1, 1024), "P", "for --strategy partial: cut the gradient into this many parts",
        fixed=True)
    staleness: int = setting(
        0, values.integer(0, 64), "K",
        "for --strategy partial or local: apply each part K steps after it was sent; the default for local "
        "is 2",
        fixed=True)
    stand_in: bool | None = switch(
        "for --strategy partial: use a rank's own updates as an estimate of the other ranks' until those "
        "arrive; on by default, if the optimizer allows it", None, fixed=True)
    average_every: int = setting(
        100, _count, "STEPS", "for --strategy partial: average the ranks' weights this often")
    local_steps: int = setting(
        8, values.integer(1, 1024), "H", "for --strategy local: exchange each weight once in this many steps",
        fixed=True)
    outer_momentum: float = setting(
        0.0, values.below_one, "X",
        "for --strategy local: the Nesterov momentum that is applied to the mean change of the weights",
        fixed=True)
    stall_timeout: float = setting(
        300.0, values.duration, "SECONDS", "end the job when a rank makes no progress for this long")

    output_dir: str = setting(
        "", values.path, "DIR", "the run folder, runs/RECIPE by default; a run found there is resumed",
        local=True, section="output")
    restart: bool = switch("start afresh, and move the old run aside", short="-r")
    checkpoint_every: int | str | None = setting(
        None, values.interval, "STEPS|TIME",
        "save a checkpoint this often, as well as after each epoch: 500 (steps), 10m or 2h")
    keep_checkpoints: int = setting(
        3, values.integer(2), "N", "keep the last N checkpoints, as well as the best one")
    log_dir: str | None = setting(
        None, values.path, "DIR", "where the ranks' logs go, if not in the run folder", local=True)
    progress: str = setting(
        "auto", values.one_of("auto", "bar", "lines", "none"), "MODE",
        "how to show progress: bar, lines, none, or auto for a bar on a terminal and lines elsewhere",
        local=True)
    summary_csv: str | None = setting(
        None, values.path, "FILE", "append a row with the run's results to FILE when it ends", local=True)
    timeline: str | None = setting(
        None, values.path, "FILE", "write a Chrome/Perfetto trace of all ranks' first steps")
    profile: tuple[int, int] | None = setting(
        None, values.step_range, "FIRST:LAST",
        "record a TensorFlow profile of these steps, or of 10:20 if you name none", bare="10:20")
    # fmt: on

    @property
    def adaptive(self) -> bool:
        return self.optimizer not in _PLAIN_OPTIMIZERS

    @property
    def suits_low_bits(self) -> bool:
        """Whether the optimizer is linear, or can run before compression (see `Optimizer.local`)."""
        return not self.adaptive or self.optimizer in ("adam", "adamw")

    @property
    def how_to_resume(self) -> str:
        return f"same command{' without --restart' * self.restart} resumes"

    @property
    def scaling(self) -> str:
        return self.lr_scaling or ("sqrt" if self.adaptive else "linear")

    @property
    def wire(self) -> WireFormat | None:
        """The format in which gradients are sent. It is None under `--compression auto`."""
        return CODES.get(self.quantization_bits) or FORMATS.get(self.compression)


DECLARED = {each.name: each.metadata for each in fields(Settings)}
BATCH_SETTINGS = ("batch_size", "global_batch_size")
DATA_SETTINGS = ("data_dir", "dataset", "config_dir", "image_column", "label_column", "val_split")
STRATEGY_OPTIONS = tuple(dict.fromkeys(name for names in STRATEGY_SETTINGS.values() for name in names))


def validate_strategy(
    settings: Settings, chosen: Mapping[str, Any], format_option: Callable[..., str]
) -> Settings:
    """Check the strategy's options and fill in its defaults.

    `format_option(name, value)` formats an option for a message, as a flag or as a keyword argument.
    """
    for name in STRATEGY_OPTIONS:
        if name in chosen and name not in STRATEGY_SETTINGS[settings.strategy]:
            owners = (
                format_option("strategy", each) for each, names in STRATEGY_SETTINGS.items() if name in names
            )
            raise ValueError(f"{format_option(name)} needs {' or '.join(owners)}")
    if settings.strategy != "local":
        return settings
    if "staleness" not in chosen:
        return replace(settings, staleness=min(settings.staleness or 2, settings.local_steps - 1))
    if settings.staleness >= settings.local_steps:
        raise ValueError(
            f"{format_option('staleness')} must be less than {format_option('local_steps')}, "
            f"which is {settings.local_steps}"
        )
    return settings


def validate_flags(settings: Settings, chosen: Mapping[str, Any]) -> Settings:
    """Like `validate_strategy`, for a command line. It also refuses `-q` together with `--compression`."""
    if chosen.get("quantization_bits", 32) != 32 and chosen.get("compression", "none") != "none":
        raise InputError("-q and --compression both choose the wire format: give one of them")
    try:
        return validate_strategy(settings, chosen, flag)
    except ValueError as error:
        raise InputError(str(error)) from None


def strategy_options(settings: Settings) -> dict[str, Any]:
    return {name: getattr(settings, name) for name in STRATEGY_SETTINGS[settings.strategy]}
