import subprocess

from hvdtrain.cli.data import main
from tests.data import samples
from tests.launch import HVDTRAIN


def test_check_reports_format_counts_classes_and_bad_files(tmp_path, capsys):
    samples.write(samples.as_folders(tmp_path) / "val/bee/odd\nname.jpg", "<html>")
    assert main(["check", str(tmp_path)]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert {"Format: class folders", "Training: 12 images", "Validation: 8 images", "1 4 3 bee"} <= set(lines)
    assert lines[-2:] == [
        f"{tmp_path}/val/bee/odd\\nname.jpg: it is not an image in a known format",
        "Bad files: 1",
    ]


def test_check_fails_on_data_that_would_stop_a_run(tmp_path):
    for path in samples.as_folders(tmp_path).glob("train/[ab]*/*"):
        path.write_bytes(b"")
    result = subprocess.run([HVDTRAIN, "data", "check", tmp_path], capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stdout.count("it is empty")) == (2, 8)
    assert "8 of 12 images" in result.stderr and "Traceback" not in result.stderr
