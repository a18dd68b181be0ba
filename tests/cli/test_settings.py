import pytest

from hvdtrain.cli.train import parse_training
from hvdtrain.errors import InputError
from hvdtrain.recipe_client.defaults import global_batch


def settings(line):
    return parse_training(line.split())[1]


def test_resnets_defaults_are_the_reference_recipe():
    recipe, s = parse_training(["resnet"])
    assert (s.epochs, s.learning_rate, s.momentum, s.weight_decay) == (182, 0.1, 0.9, 2e-4)
    assert (s.lr_schedule, s.output_dir, global_batch(s, recipe, 4)) == ("steps:50%,75%", "runs/resnet", 512)


def test_underscores_and_letter_case():
    s = settings("resnet --data_dir=my_data --output_dir my_run --optimizer AdamW --time_limit 1:30:00")
    assert (s.data_dir, s.output_dir, s.optimizer, s.time_limit) == ("my_data", "my_run", "adamw", 5400)


def test_cntks_command_line():
    s = settings("inception -q 1 -n 3 -m 64 -e 1000 -r -datadir D -outputdir O")
    assert (s.wire.name, s.epochs, s.global_batch_size, s.epoch_size, s.restart) == ("q1", 3, 64, 1000, True)


def test_another_optimizer_gets_a_rate_that_suits_it():
    assert settings("resnet --optimizer adam").learning_rate == 1e-3
    assert settings("resnet --optimizer nesterov").learning_rate == 0.1
    assert settings("resnet --optimizer adam --learning-rate 0.5").learning_rate == 0.5


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("resnet --epochs 0", "--epochs: expected a whole number, 1 or more, got '0'"),
        ("resnet --learning-rate nan", "--learning-rate: expected a number above 0"),
        ("resnet --target-accuracy 60", "such as 0.6 or 60%"),
        ("resnet -q 3", "expected one of 1, 2, 4, 8, 16, 32"),
        ("resnet -q 1 --compression fp16", "give one of them"),
        ("resnet --stand-in", "--stand-in needs --strategy partial"),
        ("resnet --strategy partial --stand-in --optimizer rmsprop", "adam or adamw, not rmsprop"),
        ("resnet --batch-size 1 --global-batch-size 2", "not both"),
        ("resnet --image-size 100000", "the limit is 4,096"),
        ("resnet --lr-schedule steps", "--lr-schedule: expected constant"),
        ("resnet --epocs 3", "did you mean --epochs?"),
        ("resnet --output-dir=", "is a shell variable unset?"),
        ("alexnet --depth 3", "--depth does not apply"),
        ("--epochs 3", "name the recipe first"),
    ],
)
def test_bad_flags_are_named(line, message):
    with pytest.raises(InputError) as caught:
        settings(line)
    assert message in str(caught.value)


CLEAN = 'epochs = 3\nbatch-size = 16\noptimizer = "adam"\nxla = true\n'


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "# A title\n\n" + CLEAN.replace("\n", "  \r\r").rstrip(),
        'EPOCHS = "3"\nBatch_Size = 16\nOptimizer = "Adam"\nxla = "yes"',
    ],
)
def test_a_config_file_however_it_was_saved(tmp_path, text):
    (tmp_path / "a.toml").write_bytes(text.encode())
    expected = settings("resnet --epochs 3 --batch-size 16 --optimizer adam --xla")
    assert settings(f"resnet --config {tmp_path}/a.toml") == expected


def test_a_config_file_cannot_take_all_memory(tmp_path):
    with pytest.raises(InputError, match="over the limit"):
        parse_training(["resnet", "--config", "/dev/zero"])
    for text in ("a = " + "[" * 5000, "a." * 100_000 + "a = 1"):
        (tmp_path / "deep.toml").write_text(text)
        with pytest.raises(InputError, match="nested too deeply"):
            parse_training(["resnet", "--config", str(tmp_path / "deep.toml")])


def test_flags_win_over_the_file(tmp_path):
    (tmp_path / "a.toml").write_text(CLEAN)
    s = settings(f"resnet --epochs 4 --config {tmp_path}/a.toml --global-batch-size 8 --no-xla")
    assert (s.epochs, s.batch_size, s.global_batch_size, s.xla, s.optimizer) == (4, None, 8, False, "adam")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"epochs = 3\noptimizer = adam", "line 2"),
        (b"epoch = 3", "did you mean epochs"),
        (b"epochs = 2.5", "epochs: expected a whole number"),
        (b"[train]\nepochs = 3", r"remove the heading \[train\]"),
        (b"batch_size = 1\nbatch-size = 2", "set twice"),
        (rb'data_dir = "C:\temp\new"', "single quotes"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (b"#" * 2**21, "over the limit"),
    ],
    ids=range(8),
)
def test_a_bad_config_file_is_named_with_the_cause(tmp_path, content, message):
    (tmp_path / "a.toml").write_bytes(content)
    with pytest.raises(InputError, match=f"a.toml.*{message}"):
        settings(f"resnet --config {tmp_path}/a.toml")
