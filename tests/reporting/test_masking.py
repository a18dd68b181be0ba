import pytest

from hvdtrain.masking import masked, masked_command, masked_script_command, without_arguments


@pytest.mark.parametrize(
    "words",
    [
        ["--hf-token", "s3cr3t"],
        ["--api_key=s3cr3t"],
        ["--accessKey", "s3cr3t"],
        ["DB_PASSWORD=s3cr3t"],
        ["--db", "https://me:s3cr3t@host/x"],
        ["https://me:a@b/s3cr3t@host/x"],
        ["https://host/x?a=1&sig=s3cr3t"],
        ['{"password": "s3cr3t"}'],
        ["hf_s3cr3ts3cr3ts3cr3t"],
    ],
)
def test_secrets_are_hidden(words):
    shown = " ".join(masked_command(["train.py", *words, "--epochs", "3"]))
    assert "s3cr3t" not in shown and shown.endswith("--epochs 3")


def test_other_words_stay():
    words = [
        "--max_tokens",
        "512",
        "--tokenizer=bpe",
        "https://host:8080/a",
        "git@host:repo",
        "--monkey",
        "3",
    ]
    assert masked_command(words) == words and masked(" ".join(words)) == " ".join(words)


@pytest.mark.parametrize(
    ("given", "stored"),
    [
        (
            "--accesstoken S3CRET --db-pw=S3CRET --licence S3CRET",
            "--accesstoken *** --db-pw=*** --licence ***",
        ),
        ("S3CRET -pS3CRET db.user=S3CRET S3CRET== -- S3CRET", "*** -p*** *** *** -- ***"),
        ("--db-pw 1234 --pin=1234 --password -S3CRET", "--db-pw *** --pin=*** --password ***"),
        ("--rate 1e-3 --shift=-2 -n4 lr=0.1 -.5 --fast -v", None),
        ("--data images --out=images images/a.csv", None),
    ],
)
def test_of_a_script_s_values_only_numbers_and_paths_are_kept(given, stored, tmp_path, monkeypatch):
    (tmp_path / "images").mkdir()
    (tmp_path / "images/a.csv").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["train.py", *given.split()])
    assert masked_script_command(["python", "train.py", *given.split()])[2:] == (stored or given).split()
    assert "S3CRET" not in without_arguments(f"cannot log in with {given}")
