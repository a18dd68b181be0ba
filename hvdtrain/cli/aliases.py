"""The flags of the systems that hvdtrain replaces, rewritten to ours before parsing."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass

from hvdtrain.errors import InputError
from hvdtrain.recipes import RECIPES
from hvdtrain.trainer.values import TRUTH

#: A placeholder for CNTK's flag, whose meaning depends on the other flags. `_resolve_scale_up` replaces it.
_SCALE_UP = "--scale-up"
_SCALE_UP_BATCH = "32"


class _NeedsLauncher(ValueError):
    """The old flag described the layout of a cluster, which is now the launcher's job."""

    def __init__(self, ranks: str = "N", hosts: str = " -H HOST:SLOTS,...") -> None:
        super().__init__(f"-np {ranks}{hosts}")


@dataclass(frozen=True)
class _Alias:
    #: Turns the old flag's value into our arguments, or raises `ValueError` to refuse the value.
    rewrite: Callable[[str], list[str]]
    #: Whether the flag is a boolean in absl's style: `--x`, `--x=False`, `--x False` or `--nox`.
    is_switch: bool = False


def _renamed(flag: str) -> _Alias:
    return _Alias(lambda value: [flag, value] if not value.startswith("-") else [f"{flag}={value}"])


def _switch(*arguments: str, off: tuple[str, ...] = ()) -> _Alias:
    def rewrite(value: str) -> list[str]:
        if value.lower() not in TRUTH:
            raise ValueError("expected True or False")
        return list(arguments if TRUTH[value.lower()] else off)

    return _Alias(rewrite, is_switch=True)


def _choice(choices: dict[str, list[str]]) -> _Alias:
    def rewrite(value: str) -> list[str]:
        if value.lower() not in choices:
            raise ValueError(f"hvdtrain supports {', '.join(choices)}")
        return choices[value.lower()]

    return _Alias(rewrite)


def _implied(*values: str) -> _Alias:
    """Accept the values that describe what hvdtrain does anyway."""
    return _choice({value: [] for value in values})


def _refused(advice: str) -> _Alias:
    def rewrite(value: str) -> list[str]:
        raise ValueError(advice)

    return _Alias(rewrite)


def _cluster(value: str) -> list[str]:
    raise _NeedsLauncher


def _num_gpus(value: str) -> list[str]:
    if not value.isdecimal():
        raise ValueError("expected a number of GPUs")
    if int(value) > 1:
        raise _NeedsLauncher(value, "")
    return _device("gpu" if int(value) else "cpu")


def _device(value: str) -> list[str]:
    if value.isdecimal():
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        if visible is not None and int(value) >= len(visible.split(",")):
            raise ValueError(f"CUDA_VISIBLE_DEVICES={visible} has no such device")
        os.environ["CUDA_VISIBLE_DEVICES"] = value if visible is None else visible.split(",")[int(value)]
    elif value.lower() == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif value.lower() != "gpu":
        raise ValueError("expected cpu, gpu or a GPU's number")
    return []


def _model(value: str) -> list[str]:
    if match := re.fullmatch(r"resnet(20|32|44|56|110)", value):
        return ["--model", "resnet", "--depth", match[1]]
    return ["--model", {"inception3": "inception", "resnet50_v1.5": "resnet50"}.get(value, value)]


_TABLE = {
    # CNTK. Its -q and -r are our own flags too.
    "-datadir --datadir": _renamed("--data-dir"),
    "-configdir --configdir": _renamed("--config-dir"),
    "-outputdir --outputdir": _renamed("--output-dir"),
    "-logdir --logdir": _renamed("--log-dir"),
    "-n --num_epochs": _renamed("--epochs"),
    "-m --minibatch_size": _renamed("--global-batch-size"),
    "-e": _renamed("--epoch-size"),
    "--quantized_bits": _renamed("--quantization-bits"),
    "-s --scale_up": _switch(_SCALE_UP),
    "-device --device": _Alias(_device),
    "-profile": _switch("--profile"),
    # tensorflow/models
    "-dd": _renamed("--data-dir"),
    "-md --model_dir --train_dir": _renamed("--output-dir"),
    "-rs --resnet_size": _renamed("--depth"),
    "-te --train_epochs": _renamed("--epochs"),
    "-bs": _renamed("--batch-size"),
    "-mts --max_train_steps": _renamed("--max-steps"),
    "-st --stop_threshold": _renamed("--target-accuracy"),
    "-synth --use_synthetic_data": _switch("--dataset", "synthetic"),
    "--clean": _switch("--restart"),
    "-dt --dtype": _choice({"fp32": [], "fp16": ["--precision", "mixed_float16"]}),
    "-rv --resnet_version": _implied("1"),
    "--export_dir": _refused("after training, run `hvdtrain export RUN`"),
    # disAlexNet
    "--Batch_size": _renamed("--batch-size"),
    "--Learning_rate": _renamed("--learning-rate"),
    "--Epoch": _renamed("--epochs"),
    "--targted_accuracy": _renamed("--target-accuracy"),
    "--imagenet_path": _renamed("--data-dir"),
    # tf_cnn_benchmarks
    "--model": _Alias(_model),
    "--use_fp16": _switch("--precision", "mixed_float16"),
    "--xla --xla_compile": _switch("--xla", off=("--no-xla",)),
    "--forward_only": _switch("--forward-only"),
    "--trace_file": _renamed("--timeline"),
    "--data_name": _implied("imagenet", "cifar10"),
    "--data_format": _implied("nhwc", "nchw", "channels_last", "channels_first"),
    "--local_parameter_device": _implied("cpu", "gpu"),
    "--variable_update": _implied(
        "horovod", "replicated", "parameter_server", "distributed_replicated", "collective_all_reduce"
    ),
    # Parameter servers, and several GPUs in one process
    "--job_name --task_index --ps_hosts --worker_hosts": _Alias(_cluster),
    "-ng --num_gpus": _Alias(_num_gpus),
}
_ALIASES = {name.replace("_", "-"): alias for names, alias in _TABLE.items() for name in names.split()}


def translate(command: str, argv: list[str]) -> list[str]:
    """Return `argv` in hvdtrain's own flags. A device flag takes effect here, in `CUDA_VISIBLE_DEVICES`."""
    if command not in (*RECIPES, "train", "benchmark"):
        return argv
    if command == "cifar-cnn" and argv[:1] == ["wk"]:  # Ako's `wk INDEX`
        raise _launch_error(" ".join(argv[:2]), _NeedsLauncher(), command)
    result: list[str] = []
    pending = list(argv)
    while pending and pending[0] != "--":
        word = pending.pop(0)
        name, alias, value = _look_up(word)
        if alias is None:
            result.append(word)
            continue
        if value is None:
            value = _take_value(name, alias, pending)
        try:
            result += alias.rewrite(value)
        except _NeedsLauncher as error:
            raise _launch_error(name, error, command) from None
        except ValueError as error:
            raise InputError(f"{name} {value}: {error}") from None
    return _resolve_scale_up(result) + pending


def _look_up(word: str) -> tuple[str, _Alias | None, str | None]:
    """Return a word's flag, the flag's alias, and the value if the word holds one."""
    name, equals, value = word.partition("=")
    key = name.replace("_", "-")
    if key in _ALIASES:
        return name, _ALIASES[key], value if equals else None
    if re.fullmatch(r"-[nme]\d+", word):
        return word[:2], _ALIASES[word[:2]], word[2:]
    negated = _ALIASES.get(f"--{key[4:]}") if key.startswith("--no") else None
    if negated and negated.is_switch:
        return name, negated, "false"
    return name, None, None


def _take_value(name: str, alias: _Alias, pending: list[str]) -> str:
    if alias.is_switch:
        return pending.pop(0) if pending and pending[0].lower() in TRUTH else "true"
    if not pending or re.match(r"-\D", pending[0]):
        raise InputError(f"{name} needs a value")
    return pending.pop(0)


def _resolve_scale_up(arguments: list[str]) -> list[str]:
    """As in CNTK, scaling up means 32 examples per rank, unless the user gives a batch size."""
    if _SCALE_UP not in arguments:
        return arguments
    rest = [word for word in arguments if word != _SCALE_UP]
    sized = any(re.match(r"--(global[-_])?batch[-_]size(=|$)", word) for word in rest)
    return rest if sized else [*rest, "--batch-size", _SCALE_UP_BATCH]


def _launch_error(name: str, layout: _NeedsLauncher, command: str) -> InputError:
    return InputError(
        f"{name}: hvdtrain has no parameter servers, and a launcher starts one process per GPU or worker. "
        f"Leave this out and run, once:\n  horovodrun {layout} hvdtrain {command} ..."
    )
