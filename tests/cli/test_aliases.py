import os
import shlex

import pytest

from hvdtrain.cli.aliases import translate
from hvdtrain.errors import InputError

LINES = [
    (
        "inception",
        "-q 1 -n 3 -m 64 -e 1000 -r -datadir D -outputdir O",
        "-q 1 --epochs 3 --global-batch-size 64 --epoch-size 1000 -r --data-dir D --output-dir O",
    ),
    (
        "inception",
        "--num_epochs=3 -m64 --quantized_bits 4 -configdir C -logdir L -profile",
        "--epochs 3 --global-batch-size 64 --quantization-bits 4 --config-dir C --log-dir L --profile",
    ),
    ("inception", "-s True", "--batch-size 32"),
    ("inception", "-s False", ""),
    ("inception", "-s True -m 256", "--global-batch-size 256"),
    ("inception", "--batch_size=8 --scale_up True", "--batch_size=8"),
    (
        "resnet",
        "--data_dir=D --resnet_size=32 --train_epochs 5 --model_dir 'my runs/a=b' --num_gpus=1 --clean",
        "--data_dir=D --depth 32 --epochs 5 --output-dir 'my runs/a=b' --restart",
    ),
    ("resnet", "-rs 56 -dt fp16 -synth", "--depth 56 --precision mixed_float16 --dataset synthetic"),
    (
        "alexnet",
        "--optimizer=RMSProp --Batch_size=128 --Learning_rate=1e-4 --Epoch=10 --targted_accuracy=0.5 "
        "--imagenet_path=I",
        "--optimizer=RMSProp --batch-size 128 --learning-rate 1e-4 --epochs 10 --target-accuracy 0.5 "
        "--data-dir I",
    ),
    (
        "benchmark",
        "--model=inception3 --variable_update=horovod --use_fp16=True --xla=false --trace_file=t.json",
        "--model inception --precision mixed_float16 --no-xla --timeline t.json",
    ),
    ("resnet", "--noxla", "--no-xla"),
    (
        "benchmark",
        "--model resnet56 --forward_only --nouse_fp16 --xla True --data_format=NHWC",
        "--model resnet --depth 56 --forward-only --xla",
    ),
]


@pytest.mark.parametrize(("command", "old", "new"), LINES)
def test_old_lines_become_ours(command, old, new):
    assert translate(command, shlex.split(old)) == shlex.split(new)


@pytest.mark.parametrize(
    ("command", "line"),
    [
        ("train", "--xla mine:recipe --epochs 2 -q 4 -r --output-dir n"),
        ("resnet", "--epochs 1 -- -n 3"),
        ("predict", "RUN -n"),
    ],
)
def test_our_own_lines_pass_unchanged(command, line):
    assert translate(command, line.split()) == line.split()


@pytest.mark.parametrize(
    ("command", "line", "launch"),
    [
        ("alexnet", "ps:2222 a:2222,b:2222 --job_name=worker --task_index=0", "-np N -H HOST:SLOTS,..."),
        ("resnet", "--task_index 1", "-np N -H HOST:SLOTS,..."),
        ("benchmark", "--ps_hosts=a:1", "-np N -H HOST:SLOTS,..."),
        ("cifar-cnn", "wk 0", "-np N -H HOST:SLOTS,..."),
        ("benchmark", "--num_gpus=4", "-np 4"),
    ],
)
def test_cluster_flags_give_the_launcher_line(command, line, launch):
    with pytest.raises(InputError) as caught:
        translate(command, line.split())
    assert f"horovodrun {launch} hvdtrain {command}" in str(caught.value)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("-n", "-n needs a value"),
        ("-datadir -n 3", "-datadir needs a value"),
        ("--use_fp16=maybe", "--use_fp16 maybe: expected True or False"),
        ("--num_gpus=all", "--num_gpus all: expected a number"),
        ("--variable_update=independent", "--variable_update independent: hvdtrain supports horovod"),
        ("--resnet_version=2", "--resnet_version 2: hvdtrain supports 1"),
        ("--export_dir=E", "hvdtrain export RUN"),
        ("-device tpu", "-device tpu: expected cpu, gpu"),
    ],
)
def test_refusals_name_the_flag_as_typed(line, message):
    with pytest.raises(InputError, match=message):
        translate("resnet", line.split())


def test_device_counts_among_the_visible_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    with pytest.raises(InputError, match="no such device"):
        translate("inception", ["-device", "2"])
    assert translate("inception", ["-device", "1"]) == []
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "6"
    assert translate("benchmark", ["--device=cpu"]) == []
    assert os.environ["CUDA_VISIBLE_DEVICES"] == ""


@pytest.mark.parametrize(("count", "visible"), [(0, ""), (1, "4,6")])
def test_asking_for_no_gpus_hides_them(monkeypatch, count, visible):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    assert translate("resnet", [f"--num_gpus={count}"]) == []
    assert os.environ["CUDA_VISIBLE_DEVICES"] == visible
