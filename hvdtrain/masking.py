"""Keeps tokens and passwords out of what hvdtrain writes or prints."""

import os
import re
import sys
from collections.abc import Iterator, Sequence

HIDDEN = "***"
_WORD = (
    r"(?:[a-z]*(?:token|password|passwd|secret)|pass(?:phrase|code)?|pwd?|pin|(?:api|access|secret)?key"
    r"|credentials?|auth|sig|signature)"
)
#: Such as hf-token, DB_PASSWORD or accessKey, but not max_tokens or tokenizer.
_NAME = rf"(?:[\w.-]*[-_.]|-*[a-z]+(?=(?-i:[A-Z]))|-*){_WORD}(?:[-_]?id)?"
_PATTERNS = [
    (re.compile(r"(://[^\s/:@]*:)\S*(@)"), rf"\1{HIDDEN}\2"),
    (re.compile(r"(://)[^\s/:@]{16,}(@)"), rf"\1{HIDDEN}\2"),
    (re.compile(rf"""((?<![\w.-]){_NAME}(?:=|["']\s*:\s*["']))[^\s&"']+""", re.I), rf"\1{HIDDEN}"),
    (re.compile(r"\b(hf_|gh[pousr]_|github_pat_|glpat-|sk-|xox[abp]-|AKIA|Bearer )[\w.-]{16,}"), HIDDEN),
]
_NUMBER = re.compile(r"[+-]?(\d[\d_]*\.?\d*|\.\d+)(e[+-]?\d{1,3})?", re.I)
#: A flag and the value attached to it, as in `--rate=3`, `rate=3` and `-r3`.
_FLAG = re.compile(r"(--[a-z][\w.-]*(?:=|$)|--$|-[a-z]|[a-z][\w.-]*=)?(.*)", re.I | re.S)
#: A shorter value is found in all sorts of text by chance.
_MIN_SEARCHED_LENGTH = 4


def masked(text: str) -> str:
    for pattern, replacement in _PATTERNS:
        text = pattern.sub(replacement, text)
    return text


def masked_command(words: Sequence[str]) -> list[str]:
    shown = []
    for flag, before, word in zip(["", "", *words], ["", *words], words, strict=False):
        name, equals, _ = word.partition("=")
        # MPICH takes a variable in three words, as in `-genv HF_TOKEN value`.
        follows_a_name = before.startswith("-") or flag in ("-genv", "-env")
        if follows_a_name and re.fullmatch(_NAME, before, re.I) and not word.startswith("--"):
            shown.append(HIDDEN)
        else:
            shown.append(
                name + equals + HIDDEN if equals and re.fullmatch(_NAME, name, re.I) else masked(word)
            )
    return shown


def masked_script_command(words: Sequence[str]) -> list[str]:
    """Mask `python SCRIPT ARGUMENTS`. Of the values, only numbers and paths that exist are shown.

    A script may give a secret's flag any name, so no list of names could find them all.
    """
    return [*words[:2], *(shown for shown, _ in _script_arguments(words[2:]))]


def without_arguments(text: str) -> str:
    """Mask each value on this process's command line that `masked_script_command` would not show."""
    values = {value for _, value in _script_arguments(sys.argv[1:]) if len(value) >= _MIN_SEARCHED_LENGTH}
    for value in sorted(values, key=len, reverse=True):
        text = text.replace(value, HIDDEN)
    return text


def _script_arguments(words: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yield each word as it may be stored, and the value that was hidden in it, if any."""
    for word, by_name in zip(words, masked_command(words), strict=True):
        match = _FLAG.fullmatch(word)
        assert match
        flag, value = match[1] or "", match[2]
        is_harmless = _NUMBER.fullmatch(value) or os.path.exists(value) or os.path.exists(word)
        if word == by_name and (is_harmless or (flag.startswith("-") and not value)):
            yield word, ""
        else:
            # What looks like the name in `name=value` may be the start of a secret in Base64.
            is_flag = flag.startswith("-") and by_name.startswith(flag)
            yield flag * is_flag + HIDDEN, value if is_flag or len(value) >= _MIN_SEARCHED_LENGTH else word
