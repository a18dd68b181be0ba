import pytest

from hvdtrain.masking import masked, masked_command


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
